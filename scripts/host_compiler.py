"""Stops a build at once if the C++ compiler is too old, with the command that mends it. Run it, or call `check`."""

import os
import shlex
import shutil
import subprocess
import sys

OLDEST_GCC = 11
# CUDA 12.1 accepts no later one.
FETCHED_GCC = 12
# Of the library features that the source needs, std::bit_cast came last.
_PROBE = "#include <version>\n#ifndef __cpp_lib_bit_cast\n#error\n#endif\n"


def check() -> None:
    compiler = os.environ.get("CXX") or "c++"
    if not _is_new_enough(compiler):
        name = _output(compiler, "--version").partition("\n")[0]
        found = f"{compiler} is {name}" if name else f"{compiler} does not run"
        sys.exit(f"error: Tailrace needs GCC {OLDEST_GCC} or later, and {found}. Run this, and try again:\n  {_fix()}")
    # nvcc takes the gcc on the PATH, whatever CXX says.
    if not _is_new_enough("gcc"):
        os.environ.setdefault("CUDAHOSTCXX", shutil.which(shlex.split(compiler)[-1]) or compiler)


def _fix() -> str:
    for version in (FETCHED_GCC, OLDEST_GCC, *range(FETCHED_GCC + 1, 20)):
        if _is_new_enough(f"g++-{version}"):
            return f"export CXX=g++-{version}"
    packages = f"-c conda-forge gxx={FETCHED_GCC}"
    if prefix := os.environ.get("CONDA_PREFIX"):
        installer = "conda" if shutil.which("conda") or not os.environ.get("MAMBA_EXE") else "micromamba"
        return f"{installer} install {packages} && export CXX={shlex.quote(prefix + '/bin/g++')}"
    # Debian 11 and Ubuntu 20.04 offer nothing later than GCC 10.
    for package in (f"g++-{FETCHED_GCC}", f"g++-{OLDEST_GCC}"):
        if _output("apt-cache", "search", "--names-only", f"^{package.replace('+', '[+]')}$"):
            return f"{'sudo ' if os.geteuid() else ''}apt-get install {package} && export CXX={package}"
    return f"conda create -n tailrace {packages} python=3.12 && conda activate tailrace && export CXX=g++"


def _is_new_enough(compiler: str) -> bool:
    return bool(_output(compiler, "-std=c++20", "-E", "-x", "c++", "-", text=_PROBE))


def _output(command: str, *words: str, text: str = "") -> str:
    """Nothing if it fails."""
    try:
        result = subprocess.run([*shlex.split(command), *words], input=text, capture_output=True, text=True)
    except OSError:
        return ""
    return "" if result.returncode else result.stdout


if __name__ == "__main__":
    check()
