"""The check of the C++ compiler, on machines that are made up."""

import os
import shutil
import subprocess
import sys
from unittest import mock

import pytest

import host_compiler
from support.manual import ROOT

PROGRAMS = {
    "old": 'test "$1" = --version && echo "g++ (Ubuntu) 9.4.0"',
    "new": "echo fine",
    "apt with 11": 'case "$3" in *-11*) echo g++-11;; esac',
    "apt without": "true",
}


@pytest.fixture
def machine(tmp_path):
    def make(programs, **variables):
        for name, kind in programs.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{PROGRAMS[kind]}\n")
            (tmp_path / name).chmod(0o755)
        os.environ.update(variables, PATH=str(tmp_path))

    with mock.patch.dict(os.environ, clear=True), mock.patch("os.geteuid", return_value=1000):
        yield make


@pytest.mark.parametrize(
    ("programs", "variables", "fix"),
    [
        ({"g++-10": "old", "g++-13": "new"}, {}, "export CXX=g++-13"),
        ({}, {"CONDA_PREFIX": "/a b"}, "conda install -c conda-forge gxx=12 && export CXX='/a b/bin/g++'"),
        ({}, {"CONDA_PREFIX": "/a", "MAMBA_EXE": "/m"}, "micromamba install -c conda-forge gxx=12 &&"),
        ({"apt-cache": "apt with 11"}, {}, "sudo apt-get install g++-11 && export CXX=g++-11"),
        ({"apt-cache": "apt without"}, {}, "conda create -n tailrace -c conda-forge gxx=12 python=3.12 &&"),
    ],
)
def test_an_old_compiler_gets_the_one_command_for_its_machine(machine, programs, variables, fix):
    machine({"c++": "old"} | programs, **variables)
    with pytest.raises(SystemExit) as stop:
        host_compiler.check()
    problem, command = stop.value.code.splitlines()
    assert "GCC 11 or later, and c++ is g++ (Ubuntu) 9.4.0" in problem
    assert command.strip().startswith(fix)


@pytest.mark.parametrize(("gcc", "is_named"), [("old", True), ("new", False)])
def test_nvcc_gets_the_named_compiler_only_if_its_own_is_too_old(machine, tmp_path, gcc, is_named):
    machine({"gcc": gcc, "g++-11": "new"}, CXX="g++-11")
    host_compiler.check()
    assert os.environ.get("CUDAHOSTCXX") == (str(tmp_path / "g++-11") if is_named else None)


def test_the_set_up_stops_before_it_installs_anything(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    variables = os.environ | {"CXX": "no-such-compiler", "PYTHON": sys.executable}
    result = subprocess.run([tmp_path / "scripts/setup"], env=variables, capture_output=True, text=True)
    assert result.returncode == 1 and "no-such-compiler does not run" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["scripts"]
