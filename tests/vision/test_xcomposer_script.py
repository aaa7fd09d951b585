"""The script that LMDeploy 0.5 met with an assertion: a 4-bit XComposer 2.5 by its Hub id, inside an event loop."""

import contextlib
import json
import os
import shutil
import subprocess
import sys

import pytest

from support.full_size_xcomposer import REPLY, full_size, write_xcomposer
from support.gpus import needs_gpu, only_free
from support.images import blotches, saved
from support.mock_hub import mock_hub
from support.mock_servers import serving

NAME = "internlm/internlm-xcomposer2d5-7b-4bit"
SCRIPT = f"""
import asyncio, json, sys
from lmdeploy import TurbomindEngineConfig, pipeline
from lmdeploy.vl import load_image

async def cell():
    pipe = pipeline({NAME!r}, backend_config=TurbomindEngineConfig(model_format="awq"))
    print(pipe(("describe this image", load_image(sys.argv[1]))))
    return pipe._runner.info.weight_bytes, pipe._runner.engine.stats().tiles_encoded, "torch" in sys.modules

print(json.dumps(asyncio.run(cell())))
"""


@pytest.mark.parametrize(
    ("where", "layers"),
    [("cpu", 2), pytest.param("cuda", None, marks=[pytest.mark.gpu, pytest.mark.exclusive, needs_gpu])],
)
def test_the_script(tmp_path, request, where, layers):
    request.addfinalizer(lambda: shutil.rmtree(tmp_path))  # pytest would keep these gigabytes.
    folder = write_xcomposer(tmp_path / "published", full_size("2.5", layers))
    for file in ("modeling_internlm_xcomposer2.py", "training_args.bin", "SimHei.ttf"):
        (folder / file).write_text("raise SystemExit('never needed')")
    photo = saved(blotches(0), "JPEG")
    with (
        mock_hub(NAME, folder, tmp_path / "cache", links=True) as hub,
        serving(lambda request: request.reply(photo)) as site,
        only_free(22e9) if where == "cuda" else contextlib.nullcontext(),
    ):
        environment = hub.environment | {
            "TAILRACE_DEVICE": where,
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        }
        command = [sys.executable, "-c", SCRIPT, f"{site.url}/tiger.jpeg"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=600, env=environment)
    assert result.returncode == 0, result.stderr

    *lines, figures = result.stdout.splitlines()
    printed = dict(line.split("=", 1) for line in lines)
    assert (printed["text"], printed["finish_reason"]) == (REPLY, "stop")
    assert 841 < int(printed["input_token_len"]) < 900
    weight_bytes, tiles, imported_torch = json.loads(figures)
    assert (tiles, imported_torch) == (1, False)
    # Ranks of 256, 256 and 512 on five linears, whose inputs and outputs come to 73,728.
    unused = (layers or 32) * 1024 * 73728 * 2
    stored = sum(file.stat().st_size for file in folder.glob("pytorch_model*.bin"))
    shortlist = 0.27 * 92544 * 4096 * 2 if where == "cpu" else 0  # A CPU also keeps the head in 4 bits.
    assert weight_bytes - shortlist < stored - unused / 2
    fetched = {path.rpartition("/")[2] for _, path in hub.seen if "/resolve/" in path}
    assert {file for file in fetched if not file.startswith("pytorch_model")} == {
        "config.json",
        "tokenizer.model",
        "tokenizer_config.json",
    }
