"""Which CUDA toolkit builds the package: the system's, else PyPI's if the driver can run its code, else none."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

Version = tuple[int, int]

OLDEST = (12, 1)
# PyPI has a whole nvcc only from CUDA 13 on. cuBLAS is there for its headers.
PYPI_VERSION = (13, 0)
PYPI_DRIVER = 580
PYPI_REQUIREMENT = "cuda-toolkit[cccl,crt,cublas,cudart,nvcc,nvvm]=={}.{}.*".format(*PYPI_VERSION)


@dataclass(frozen=True)
class Choice:
    setting: str | None
    """The value of TAILRACE_CUDA for CMake, or None for PyPI's toolkit, which has no folder until it is installed."""
    reason: str


def choose() -> Choice:
    asked = os.environ.get("TAILRACE_CUDA") or "auto"
    if asked.lower() == "off":
        return Choice("off", "the CPU alone, as TAILRACE_CUDA is off")
    if asked.lower() != "auto":
        return Choice(str(Path(asked).absolute()), f"the CUDA toolkit in {asked}, which TAILRACE_CUDA names")

    nvcc, driver = _system_nvcc(), driver_version()
    version = _nvcc_version(nvcc) if nvcc else None
    if version and version >= OLDEST:
        reason = f"the system's CUDA {_text(version)} ({nvcc})"
        if driver and driver[0] < version[0]:
            reason += (
                f". The driver supports only CUDA {_text(driver)}, so this build cannot use the GPU: update the "
                f"driver, or set TAILRACE_CUDA to the folder of an older toolkit ({_text(OLDEST)} or later)"
            )
        return Choice("auto", reason)

    if version:
        lack = f"{nvcc} is CUDA {_text(version)}, older than {_text(OLDEST)},"
    else:
        lack = f"{nvcc} does not run" if nvcc else "there is no nvcc"
    if driver is None:
        return Choice("off", f"the CPU alone, as {lack} and there is no NVIDIA driver")
    if driver >= PYPI_VERSION:
        return Choice(None, f"PyPI's CUDA {_text(PYPI_VERSION)}, as {lack} and the driver is new enough")
    return Choice(
        "off",
        f"the CPU alone, as {lack} and the driver, which supports CUDA {_text(driver)}, is too old for PyPI's nvcc. "
        f"To use the GPU, install a CUDA 12 toolkit ({_text(OLDEST)} or later) or driver {PYPI_DRIVER}, "
        "and then Tailrace again",
    )


def pypi_folder() -> str:
    for entry in sys.path:
        folder = Path(entry, "nvidia", f"cu{PYPI_VERSION[0]}").absolute()
        if (folder / "bin" / "nvcc").is_file():
            return str(folder)
    sys.exit(f"PyPI's nvcc is not installed. Run `pip install '{PYPI_REQUIREMENT}'`, or set TAILRACE_CUDA=off.")


def driver_version() -> Version | None:
    """The newest CUDA that the driver supports."""
    number = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    except OSError:
        return None
    return None if failed else (number.value // 1000, number.value % 1000 // 10)


def _system_nvcc() -> str | None:
    """Looks where cmake/cuda.cmake does."""
    homes = [f"{home}/bin" for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(name))]
    return shutil.which("nvcc", path=os.pathsep.join([*homes, *os.get_exec_path(), "/usr/local/cuda/bin"]))


def _nvcc_version(nvcc: str) -> Version | None:
    try:
        banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    except OSError:
        return None
    found = re.search(r"release (\d+)\.(\d+)", banner)
    return (int(found[1]), int(found[2])) if found else None


def _text(version: Version) -> str:
    return f"{version[0]}.{version[1]}"
