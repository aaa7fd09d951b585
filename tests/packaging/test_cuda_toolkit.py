"""The build's choice of a CUDA toolkit, on machines that are made up."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

import cuda_toolkit


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def make(nvcc, driver, asked=""):
        program = tmp_path / "nvcc"
        program.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {nvcc}, V{nvcc}.105'\n")
        program.chmod(0o755)
        monkeypatch.setattr(cuda_toolkit, "_system_nvcc", lambda: nvcc and str(program))
        monkeypatch.setattr(cuda_toolkit, "driver_version", lambda: driver)
        monkeypatch.setenv("TAILRACE_CUDA", asked)
        return cuda_toolkit.choose()

    return make


@pytest.mark.parametrize(
    ("nvcc", "driver", "setting", "reason"),
    [
        ("12.1", None, "auto", "the system's CUDA 12.1"),
        ("12.10", (13, 0), "auto", "the system's CUDA 12.10"),
        ("13.0", (12, 4), "auto", "supports only CUDA 12.4, so this build cannot use the GPU"),
        (None, (13, 0), None, "PyPI's CUDA 13.0, as there is no nvcc"),
        ("11.8", (13, 2), None, "is CUDA 11.8, older than 12.1"),
        ("broken", (13, 0), None, "does not run"),
        (None, (12, 9), "off", "install a CUDA 12 toolkit (12.1 or later) or driver 580"),
        ("12.0", (12, 2), "off", "too old for PyPI's nvcc"),
        (None, None, "off", "there is no nvcc and there is no NVIDIA driver"),
    ],
)
def test_the_system_s_nvcc_else_pypi_s_else_none(machine, nvcc, driver, setting, reason):
    choice = machine(nvcc, driver)
    assert choice.setting == setting
    assert reason in choice.reason


@pytest.mark.parametrize(("asked", "setting"), [("OFF", "off"), ("/opt/cuda-12.4", "/opt/cuda-12.4"), ("Auto", None)])
def test_the_variable_comes_first(machine, asked, setting):
    assert machine(None, (13, 0), asked).setting == setting


def test_pypi_s_toolkit_is_found_on_the_import_path(monkeypatch, tmp_path):
    monkeypatch.setattr("sys.path", [str(tmp_path)])
    with pytest.raises(SystemExit, match="pip install 'cuda-toolkit"):
        cuda_toolkit.pypi_folder()
    toolkit = tmp_path / "nvidia" / "cu13"
    (toolkit / "bin").mkdir(parents=True)
    (toolkit / "bin" / "nvcc").touch()
    assert cuda_toolkit.pypi_folder() == str(toolkit)


@pytest.mark.skipif(not shutil.which("cmake"), reason="CMake is not on the PATH")
@pytest.mark.parametrize(
    ("gpus", "named", "result"),
    [
        ("", "", "archs: [80;90]"),
        ("8.9 9.0", "", "archs: [80;90]"),
        ("12.0 12.0 10.0 13.5", "", "archs: [80;90;120;100]"),
        ("12.0", "9.0, 100", "archs: [90;100]"),
        ("", "135", "TAILRACE_CUDA_ARCHS names 135"),
    ],
)
def test_later_gpus_get_machine_code(tmp_path, gpus, named, result):
    for name, lines in {"nvidia-smi": gpus, "nvcc": "sm_80 sm_89 sm_90 sm_100 sm_120"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\nprintf '%s\\n' {lines}\n")
        (tmp_path / name).chmod(0o755)
    script = tmp_path / "archs.cmake"
    script.write_text(
        f'cmake_minimum_required(VERSION 3.24)\ninclude("{Path(__file__).parents[2]}/cmake/cuda_archs.cmake")\n'
        'message("archs: [${TAILRACE_ARCHS}]")'
    )
    variables = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "TAILRACE_CUDA_ARCHS": named}
    assert (
        result
        in subprocess.run(["cmake", "-Dnvcc=nvcc", "-P", script], env=variables, capture_output=True, text=True).stderr
    )
