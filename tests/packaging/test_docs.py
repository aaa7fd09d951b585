"""The manual: its examples run, its flags exist, and its links lead somewhere. Earlier examples run too.

A page's examples run in order on the CPU, offline, in a folder that has every model and file that they name. Its
servers run until the page ends. The pages in `REAL_MODELS` get real ones, and the others tiny random models under the
real names. Addresses become loopback with free ports. `_why_not_run` has the rules for what cannot run, and CMake's
lines do not run, as they would build the library again.
"""

import argparse
import contextlib
import json
import re
import runpy
import shutil
import subprocess
import sys

import numpy as np
import pytest

from support import manual
from support.adapters import write_adapter
from support.checkpoints import Recipe, write_checkpoint
from support.drafter_checkpoints import Drafter, write_drafter
from support.images import blotches
from support.manual import EARLIER_PAGES, PAGES, ROOT
from support.saved_qwen3_vision import Qwen3Recipe, qwen3_model, write_qwen3
from support.servers import PATIENCE_SECONDS, environment, free_port, wait_for
from support.videos import video_file
from support.vision_checkpoints import VisionRecipe, write_vision_checkpoint
from tailrace import cli

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT_MODELS = (SMOLLM2, "internlm/internlm2-chat-7b", "Qwen/Qwen3-8B", "MODEL", "ORIGINAL", "OTHER")
VISION_MODELS = ("HuggingFaceTB/SmolVLM-256M-Instruct", "OpenGVLab/InternVL2-26B")
VIDEO_MODEL = "Qwen/Qwen3-VL-4B-Instruct"
DRAFTER = "z-lab/Qwen3-8B-DFlash-b16"
REAL_MODELS = {
    "README.md": (SMOLLM2,),
    "embeddings.md": ("sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"),
}
ADAPTERS = ("my-sql-adapter", "my-poetry-adapter")
TINY = {"hidden_size": 128, "intermediate_size": 128, "layers": 1, "heads": 2, "kv_heads": 1, "positions": 8192}
PORTS = ("23333", "8000", "29500")
# Added to a command that would take minutes at the size shown.
SMALLER = {"bench": ["--num-prompts=4"], "quantize": ["--calib-samples=4"]}
READY = re.compile(r"^(\S+ )?tailrace: (serving |node \d+ is ready)", re.MULTILINE)


def _page_id(page):
    return f"earlier-{page.name}" if page in EARLIER_PAGES else page.name


each_page = pytest.mark.parametrize("page", PAGES, ids=_page_id)


def _why_not_run(words):
    if words[0] in ("pip", "conda", "apt", "git", "cmake", "source"):
        return "it installs or builds; test_installation.py covers ours"
    if words[0] in ("docker", "kubectl"):
        return "it needs a Docker engine or a cluster; test_deploy_files.py checks the files"
    if words[0].startswith(("scripts/", ".ci/", "build/")):
        return "it builds or tests the checkout, as CI is doing"
    if _is_benchmark(words):
        return "it times checkpoints of full size"
    if words[0] == "python" and words[1].startswith("examples/"):
        return "it trains for minutes; test_training_calls.py runs one step"
    if "--replicas" in words:
        return "Ray is slow to start; test_replicas.py runs it"
    assert words[0] in ("tailrace", "lmdeploy"), f"no rule says how to run {words}, or why not"
    return None


def _is_benchmark(words):
    return words[0] == "python" and words[1].startswith("bench/")


def _is_server(example):
    return not isinstance(example, str) and ("api_server" in example.words or "proxy" in example.words)


def _commands(script):
    """`scripts/chat` is the set-up, which CI has done, and then `tailrace chat`."""
    for command in manual.commands(script):
        is_chat = command.words[0] == "scripts/chat"
        yield command._replace(words=["tailrace", "chat", *command.words[1:]]) if is_chat else command


def _runnable(page):
    """Python programs, and commands."""
    for language, text in manual.blocks(page):
        assert language in ("python", "sh", "cpp", "cmake", "json", "yaml", "text", ""), language
        if language == "python":
            yield text
        elif language == "sh":
            yield from (command for command in _commands(text) if not _why_not_run(command.words))


def _write_config(page, folder):
    for language, text in manual.blocks(page):
        if language == "yaml":
            (folder / "server.yaml").write_text(text)


def _to_run(page):
    """An earlier example that today's manual still has runs there, unless it is a server that another may call."""
    examples = list(_runnable(page))
    if page not in EARLIER_PAGES:
        return examples
    current = [example for other in PAGES for example in _runnable(other)]
    if all(example in current for example in examples):
        return []
    return [example for example in examples if example not in current or _is_server(example)]


@pytest.fixture(scope="module")
def tiny_models(tmp_path_factory):
    text = write_checkpoint(tmp_path_factory.mktemp("text"), Recipe(**TINY))
    vision = write_vision_checkpoint(
        tmp_path_factory.mktemp("vision"), VisionRecipe("300m", Recipe("internlm2", **TINY))
    )
    adapter = write_adapter(tmp_path_factory.mktemp("adapter"), Recipe(**TINY), rank=4)
    drafter = write_drafter(tmp_path_factory.mktemp("drafter"), Drafter("dflash", taps=(1,)), Recipe(**TINY))
    models = dict.fromkeys(TEXT_MODELS, text) | dict.fromkeys(VISION_MODELS, vision)
    recipe = Qwen3Recipe("qwen3_vl", heads=1, head_dim=64)
    models[VIDEO_MODEL] = write_qwen3(tmp_path_factory.mktemp("video"), recipe, qwen3_model(recipe))
    return models | dict.fromkeys(ADAPTERS, adapter) | {DRAFTER: drafter}


class Desk:
    """Where one page's examples run."""

    def __init__(self, folder, models, cleanup):
        for name, model in models.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).symlink_to(model)
        for seed, name in enumerate(("cat.jpg", "coffee.png")):
            blotches(seed).save(folder / name)
        (folder / "river.mp4").write_bytes(video_file([np.zeros((64, 64, 3), np.uint8)] * 4))
        for name in ("script.py", "MODULE.py"):
            (folder / name).write_text("import lmdeploy\nassert 'tailrace' in lmdeploy.__version__\n")
        (folder / "FILE").write_text("A river runs from the hills to the sea. " * 20)
        (folder / "lmdeploy").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m lmdeploy "$@"\n')
        (folder / "lmdeploy").chmod(0o755)
        self._variables = environment(HF_HUB_OFFLINE="1", XDG_CACHE_HOME=str(folder), no_proxy="*")
        self._variables["PATH"] = f"{folder}:{self._variables['PATH']}"
        self._folder, self._cleanup = folder, cleanup
        self._ports = {port: str(free_port()) for port in PORTS}
        self._servers = []

    def run(self, example):
        """Gives its standard output."""
        if isinstance(example, str):
            return self._finish(["-c", self._local(example)])
        words = ["-m", *map(self._local, example.words), *SMALLER.get(example.words[1], [])]
        if not _is_server(example):
            return self._finish(words, example.stdin, example.variables)
        # The page's first server is the one that its other examples call.
        port = [] if "--server-port" in words else [f"--server-port={0 if self._servers else self._ports['23333']}"]
        log = self._folder / f"server-{len(self._servers)}.log"
        with log.open("w") as file:
            command = [sys.executable, *words, *port, "--server-name=127.0.0.1"]
            process = subprocess.Popen(command, cwd=self._folder, env=self._variables | example.variables, stderr=file)
        self._cleanup.callback(process.wait)
        self._cleanup.callback(process.kill)
        self._servers.append((process, log, re.compile("joined the proxy") if "--proxy-url" in words else READY))
        return ""

    def wait_for_servers(self):
        """Not as each starts, since the nodes of one model wait for each other."""
        for process, log, sign in self._servers:
            wait_for(lambda: process.poll() is not None or sign.search(log.read_text()))  # noqa: B023
            assert process.poll() is None and "error" not in log.read_text(), log.read_text()

    def _finish(self, words, stdin="", variables=None):
        self.wait_for_servers()
        result = subprocess.run(
            [sys.executable, *words],
            cwd=self._folder,
            env=self._variables | (variables or {}),
            input=stdin,
            capture_output=True,
            text=True,
            timeout=2 * PATIENCE_SECONDS,
        )
        # A prompt that fails is logged, and raises nothing.
        assert result.returncode == 0 and "tailrace: error" not in result.stderr, f"{words}\n{result.stderr}"
        return result.stdout

    def _local(self, text):
        text = re.sub(r"\b\d+\.\d+\.\d+\.\d+\b", "127.0.0.1", text)
        return re.sub(rf"\b({'|'.join(PORTS)})\b", lambda port: self._ports[port[0]], text)


@pytest.mark.parametrize("page", [page for page in PAGES + EARLIER_PAGES if _to_run(page)], ids=_page_id)
def test_the_examples_run(page, tmp_path, request, real_model):
    is_readme = page.name == "README.md"
    models = {name: real_model(name) for name in REAL_MODELS.get(page.name, ())}
    models = models or request.getfixturevalue("tiny_models")
    with contextlib.ExitStack() as cleanup:
        desk = Desk(tmp_path, models, cleanup)
        _write_config(page, tmp_path)
        for example in _to_run(page):
            output = desk.run(example)
            if is_readme and isinstance(example, str):
                assert "Paris" in output
        desk.wait_for_servers()


class _ParsedError(Exception):
    """Stops a benchmark once it has read its flags, with those that it does not know."""


@pytest.mark.parametrize("page", PAGES + EARLIER_PAGES, ids=_page_id)
def test_the_commands_parse(page, monkeypatch, tmp_path):
    _write_config(page, tmp_path)
    monkeypatch.chdir(tmp_path)
    parse = argparse.ArgumentParser.parse_known_args

    def parse_and_stop(parser, *arguments):
        raise _ParsedError(*parse(parser, *arguments)[1])

    for words, _, _ in (command for kind, text in manual.blocks(page) if kind == "sh" for command in _commands(text)):
        if _is_benchmark(words):
            assert "argparse" in (ROOT / words[1]).read_text(), "it would run to its end"
            with monkeypatch.context() as patch, pytest.raises(_ParsedError) as unknown:
                patch.setattr(argparse.ArgumentParser, "parse_known_args", parse_and_stop)
                patch.setattr(sys, "argv", words[1:])
                runpy.run_path(str(ROOT / words[1]), run_name="__main__")
            assert not unknown.value.args
        elif words[0] in ("tailrace", "lmdeploy") and words[1] != "run":
            cli._parser(words[0]).parse_args(cli._as_parsed(words[1:]))
        elif words[0].startswith(("scripts/", ".ci/")):
            assert (ROOT / words[0]).is_file()


def _flags(parser):
    for action in parser._actions:
        yield from action.option_strings
        for command in action.choices.values() if isinstance(action.choices, dict) else ():
            yield from _flags(command)


@each_page
def test_the_flags_and_files_named_in_the_text_exist(page):
    known = set(_flags(cli._parser("tailrace")))
    known |= {flag for path in ROOT.glob("bench/*.*") for flag in re.findall(r'"(--[\w-]+)"', path.read_text())}
    for span in re.findall(r"`([^`]+)`", manual.prose(page)):
        if span.startswith(("--", "tailrace ", "lmdeploy ", "python bench/")):
            assert set(re.findall(r"--[a-z][\w-]*", span)) <= known, span
        for path in re.findall(r"(?<![\w/.])(?:bench|deploy|include|python|scripts|src|tests)/[\w./-]*", span):
            assert (ROOT / path).exists(), span


@each_page
def test_the_links_resolve(page):
    for link in re.findall(r"\]\((?!https://)([^)]*)\)", manual.prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in manual.anchors(target)), link


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name})" not in PAGES[0].read_text()] == []


@each_page
def test_the_json_parses(page):
    for text in (text for language, text in manual.blocks(page) if language == "json"):
        while text := text.strip():
            text = text[json.JSONDecoder().raw_decode(text)[1] :]


@pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")
def test_the_cpp_compiles():
    bodies = "".join(f"{{{text}}}" for page in PAGES for language, text in manual.blocks(page) if language == "cpp")
    assert bodies
    source = f"#include <tailrace/generator.h>\n#include <iostream>\nint main() {{{bodies}}}"
    command = ["c++", "-std=c++20", "-fsyntax-only", f"-I{ROOT / 'include'}", "-xc++", "-"]
    subprocess.run(command, input=source, text=True, check=True)
