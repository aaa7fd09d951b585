"""The checks on includes and on ptxas's notices can fail."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).resolve().parents[2] / "scripts"


@pytest.mark.parametrize(
    ("file", "header", "objection"),
    [
        ("engine/a.cpp", '"layers/decoder.h"', ""),
        ("cuda/linear/a.cu", "<cuda_runtime.h>", ""),
        ("layers/a.cpp", '"engine/engine.h"', "layers/ may include only"),
        ("engine/worker/a.h", '"cuda/runtime.h"', "engine/ may include only"),
        ("unlisted/a.h", '"base/error.h"', "unlisted/ may include only"),
        ("backends/a.cpp", "<cuda_runtime.h>", "without CUDA"),
        ("cuda/sizes/a.h", '"cuda/runtime.h"', "without CUDA"),
    ],
)
def test_includes_point_one_way(file, header, objection, tmp_path):
    path = tmp_path / "src" / file
    path.parent.mkdir(parents=True)
    path.write_text(f"#include {header}\n")
    command = [sys.executable, SCRIPTS / "check_includes.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == bool(objection)
    assert objection in result.stderr


@pytest.mark.parametrize(
    ("compiler", "status"),
    [
        ("echo 'ptxas info    : Used 168 registers'", 0),
        ("exit 3", 3),
        ("echo 'ptxas info    : (C7510) Potential Performance Loss: wgmma.mma_async instructions are serialized'", 1),
    ],
)
def test_serialised_wgmma_fails_the_build(compiler, status):
    result = subprocess.run([SCRIPTS / "refuse-serial-wgmma", "sh", "-c", compiler], capture_output=True)
    assert result.returncode == status
