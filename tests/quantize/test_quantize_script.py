"""The steps that LMDeploy met with a segmentation fault: quantising XComposer2-4KHD, then showing it a photograph."""

import contextlib
import os
import shutil
import subprocess
import sys

import pytest

from quantize import seconds_to_quantize
from support.checkpoints import Recipe
from support.full_size_xcomposer import REPLY, full_size, write_xcomposer
from support.gpus import needs_gpu, only_free
from support.images import blotches, saved
from support.mock_servers import serving
from support.vision_checkpoints import VisionRecipe

SCRIPT = """
import sys
from lmdeploy import TurbomindEngineConfig, pipeline

pipe = pipeline(sys.argv[1], backend_config=TurbomindEngineConfig(cache_max_entry_count=0.2, tp=1))
parts = [{"type": "text", "text": "describe this image"}, {"type": "image_url", "image_url": {"url": sys.argv[2]}}]
print(pipe([{"role": "user", "content": parts}]))
"""
NARROW = VisionRecipe("4khd", Recipe("internlm2", positions=32768))
FEW_SAMPLES = ["--calib-samples", "2", "--calib-seqlen", "128"]
is_long = pytest.mark.skipif(not os.environ.get("TAILRACE_TEST_LONG"), reason="takes minutes; set TAILRACE_TEST_LONG=1")


@pytest.mark.parametrize(
    ("where", "recipe", "flags"),
    [
        pytest.param("cpu", NARROW, FEW_SAMPLES, id="narrow"),
        pytest.param("cpu", full_size("4khd", 2, group_size=0), FEW_SAMPLES, id="two layers", marks=is_long),
        pytest.param(
            "cuda",
            full_size("4khd", group_size=0),
            [],
            id="whole",
            marks=[pytest.mark.gpu, pytest.mark.exclusive, needs_gpu],
        ),
    ],
)
def test_the_steps(tmp_path, request, monkeypatch, where, recipe, flags):
    request.addfinalizer(lambda: shutil.rmtree(tmp_path))  # pytest would keep these gigabytes.
    source = write_xcomposer(tmp_path / "published", recipe)
    monkeypatch.setenv("TAILRACE_DEVICE", where)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, sys.path)))
    photo = saved(blotches(0), "JPEG")
    with (
        serving(lambda request: request.reply(photo)) as site,
        only_free(22e9) if where == "cuda" else contextlib.nullcontext(),
    ):
        print(f"The command took {seconds_to_quantize(source, tmp_path / 'out', *flags):.1f} s", flush=True)
        command = [sys.executable, "-c", SCRIPT, tmp_path / "out", f"{site.url}/tiger.jpeg"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    printed = dict(line.split("=", 1) for line in result.stdout.splitlines())
    assert (printed["text"], printed["finish_reason"]) == (REPLY, "stop")
    assert 3661 < int(printed["input_token_len"]) < 5000
