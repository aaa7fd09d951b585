"""The build's choice of a CUDA toolkit, on machines that are made up."""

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
        ("13.0", (12, 4), "auto", "supports only CUDA 12.4, so this build cannot use the card"),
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
