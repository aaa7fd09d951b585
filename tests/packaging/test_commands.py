"""The commands and LMDeploy's import names, each in a fresh interpreter."""

import json
import os
import subprocess
import sys
import textwrap
import types

import pytest

import tailrace
from support.checkpoints import Recipe, write_checkpoint
from tailrace.cli import check_env


def python(*words, given="", cwd=None):
    environment = os.environ | {"TAILRACE_DEVICE": "cpu", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    command = [sys.executable, *map(str, words)]
    return subprocess.run(command, input=given, capture_output=True, text=True, timeout=240, env=environment, cwd=cwd)


def script(source, *words, cwd=None):
    result = python("-c", textwrap.dedent(source), *words, cwd=cwd)
    assert result.returncode == 0, result.stderr
    return result


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"), Recipe(positions=200_000))


def test_chat_from_a_pipe(smollm2):
    template = json.dumps({"model_name": "hf", "stop_words": ["."]})
    question = "What is the capital of France?\nAnswer in one sentence."
    result = python("-m", "lmdeploy", "chat", smollm2, "--session_len", 96, "--chat-template", template, given=question)
    assert result.returncode == 0, result.stderr
    assert result.stdout.strip()
    assert "." not in result.stdout
    assert ">>>" not in result.stdout + result.stderr


def test_chat_keeps_the_conversation_until_told_to_end(folder):
    # A stop on any one of these ends each reply at once, or nearly.
    template = json.dumps({"model_name": "hf", "stop_words": ["\ufffd", "e", " "]})
    flags = ["--chat-template", template, "--log-level", "info"]
    result = python("-m", "tailrace", "chat", folder, *flags, given="one\r\n\r\ntwo\n\nend\nthree\n\nexit\nfour\n")
    prompts = [line for line in result.stderr.splitlines() if " tokens: " in line]
    assert [[word in line for word in ("one", "two", "three")] for line in prompts] == [
        [True, False, False],
        [True, True, False],
        [False, False, True],
    ]


@pytest.mark.parametrize(
    ("words", "given", "cause"),
    [
        (["--session-len", "32"], "word " * 50, "prompt 0 failed"),
        ([], "/image a.png\nwhat is it?", "reads only text"),
        (["--quant-policy", "fp8"], "", "8 or 4 for a KV cache"),
        (["--backend", "pytorch", "--adapters", "a=b", "c"], "", "each adapter as NAME=PATH"),
        (["--speculative-algorithm", "eagle"], "", "needs a drafter"),
        (["--chat-template", "absent"], "", "neither a file nor one of"),
        (["--cache-max-entry-count", "0"], "", "above 0 and below 1"),
    ],
)
def test_chat_says_why_it_failed(folder, words, given, cause):
    result = python("-m", "tailrace", "chat", folder, *words, given=given)
    assert (result.returncode, result.stdout.strip()) == (1, "")
    assert cause in result.stderr
    assert "Traceback" not in result.stderr


def test_check_env(tmp_path):
    result = python("-m", "lmdeploy", "check_env", "--dump-file", tmp_path / "env.json")
    report = json.loads((tmp_path / "env.json").read_text())
    assert result.stdout.splitlines() == [f"{key}: {value}" for key, value in report.items()]
    assert report["Tailrace"] == tailrace.__version__
    assert "plain" in report["CPU kernels"]


def test_check_env_says_why_a_gpu_is_unusable():
    gpu = types.SimpleNamespace(index=0, name="T4", compute_capability=75, total_bytes=2**34, problem="too old")
    survey = types.SimpleNamespace(
        build_version="12.1", driver_needed="525", driver_version="12.4", cublas_path="", gpus=[gpu], problem=""
    )
    report = check_env.devices(survey)
    assert report["GPU 0"] == "T4, 16.0 GiB, compute capability 7.5, unusable: too old"
    assert report["CUDA available"] == "False"
    assert "driver 525" in report["Built with"]


def test_other_commands():
    assert python("-m", "tailrace", "--version").stdout == f"tailrace {tailrace.__version__}\n"
    assert {"glm4", "hf", "internlm2"} <= set(python("-m", "lmdeploy", "list").stdout.split())
    result = python("-m", "lmdeploy", "lite", "calibrate")
    assert result.returncode == 2
    assert "`lmdeploy lite calibrate` is not available" in result.stderr


def test_lmdeploy_s_imports_are_ours_and_light():
    script("""
        import sys
        from lmdeploy.messages import GenerationConfig, Response, QuantPolicy
        from lmdeploy.model import MODELS, BaseChatTemplate
        from lmdeploy.pipeline import Pipeline
        from lmdeploy.tokenizer import DetokenizeState
        from lmdeploy.cli import run
        from lmdeploy import *
        import lmdeploy.version, lmdeploy.profiler, lmdeploy.serve.openai.protocol, tailrace
        from lmdeploy.utils import get_logger
        assert lmdeploy.pipeline is tailrace.pipeline and lmdeploy.messages.Response is tailrace.Response
        from lmdeploy.vl import load_image
        from lmdeploy.vl.constants import IMAGE_TOKEN
        from lmdeploy.vl.utils import encode_image_base64, load_image_from_base64
        assert not {"PIL", "httpx"} & set(sys.modules)
        assert not {"numpy", "jinja2", "huggingface_hub", "tqdm", "torch", "tokenizers"} & set(sys.modules)
        from lmdeploy.lite.apis.auto_awq import auto_awq
        from lmdeploy.lite.apis.gptq import auto_gptq
        try:
            from lmdeploy.lite.apis.smooth_quant import smooth_quant
        except ImportError as error:
            assert "no such module" in str(error)
        else:
            raise SystemExit("imported")
    """)


def test_python_exits_cleanly_amid_a_stream_and_needs_no_torch(folder):
    result = script(
        """
        import os, sys, warnings
        sys.modules["torch"] = None
        from tailrace import GenerationConfig, TailraceError, pipeline
        pipe = pipeline(sys.argv[1], log_level="ERROR")
        pipe("a", GenerationConfig(max_new_tokens=1), do_preprocess=False)
        assert not {"numpy", "jinja2", "huggingface_hub", "tqdm"} & set(sys.modules)
        print(type(pipe.get_logits([1, 2])).__name__, flush=True)
        stream = pipe.stream_infer("a", GenerationConfig(max_new_tokens=None, ignore_eos=True))
        next(stream)
        warnings.simplefilter("ignore", DeprecationWarning)
        if os.fork() == 0:
            try:
                pipe("a")
            except TailraceError as error:
                print(error)
        else:
            print(os.wait()[1])
        """,
        folder,
    )
    assert result.stdout.splitlines() == [
        "ndarray",
        "a pipeline does not survive a fork; make it in the process that uses it",
        "0",
    ]
    assert result.stderr == ""
