"""`tailrace check_env`: what this machine has, and what the engine will make of it."""

import argparse
import importlib.util
import json
import os
import pickle
import platform
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from tailrace import _core
from tailrace._loading.libraries import library_folders
from tailrace._version import __version__

_PACKAGES = ("numpy", "tokenizers", "sentencepiece", "tiktoken", "jinja2", "huggingface_hub", "torch", "transformers")
_VARIABLES = (
    "TAILRACE_DEVICE",
    "TAILRACE_KERNELS",
    "CUDA_VISIBLE_DEVICES",
    "HF_HUB_OFFLINE",
    "LMDEPLOY_USE_MODELSCOPE",
)


def _as_yaml(report: dict[str, str]) -> bytes:
    return "".join(f"{json.dumps(key)}: {json.dumps(value)}\n" for key, value in report.items()).encode()


_WRITERS: dict[str, Callable[[dict[str, str]], bytes]] = {
    ".json": lambda report: json.dumps(report, indent=2).encode(),
    ".yml": _as_yaml,
    ".yaml": _as_yaml,
    ".pkl": pickle.dumps,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dump-file", type=Path, help="also write the report to this .json, .yml or .pkl file")


def main(arguments: argparse.Namespace) -> int:
    path = arguments.dump_file
    if path and path.suffix.lower() not in _WRITERS:
        raise _core.InvalidArgumentError(f"--dump-file is {path}; end its name in one of {', '.join(_WRITERS)}")
    report = _software() | devices(_core.survey_cuda(library_folders()))
    report |= {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    for key, value in report.items():
        print(f"{key}: {value}")
    if path:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(_WRITERS[path.suffix.lower()](report))
        except OSError as error:
            raise _core.InvalidArgumentError(f"--dump-file {path} cannot be written: {error.strerror}") from error
    return 0


def real_lmdeploy() -> str | None:
    """The folder of the LMDeploy package that `import lmdeploy` finds in place of our module, if there is one."""
    spec = importlib.util.find_spec("lmdeploy")
    if spec is None or spec.origin is None or Path(spec.origin).name != "__init__.py":
        return None
    return str(Path(spec.origin).parent)


def _software() -> dict[str, str]:
    real = real_lmdeploy()
    return {
        "sys.platform": sys.platform,
        "Platform": platform.platform(),
        "Python": " ".join(sys.version.split()),
        "GCC": _compiler("gcc", line=0),
        "NVCC": _compiler("nvcc", line=-1),
        "Tailrace": __version__,
        "LMDeploy": f"{_version('lmdeploy')} in {real}, which outranks Tailrace" if real else "answered by Tailrace",
        **{package: _version(package) for package in _PACKAGES},
    }


def devices(survey: _core.Survey) -> dict[str, str]:
    usable = [gpu for gpu in survey.gpus if not gpu.problem]
    build = f"CUDA {survey.build_version}, which needs driver {survey.driver_needed} or later"
    report = {
        "CPU kernels": ", ".join(_core.cpu_kernel_paths()),
        "CPU threads": str(_core.default_thread_count()),
        "Built with": build if survey.build_version else "no CUDA; reinstall where nvcc is present to use a GPU",
        "Driver": f"supports CUDA {survey.driver_version}" if survey.driver_version else "not found",
        "CUDA available": str(bool(usable)),
    }
    if survey.problem:
        report["CUDA problem"] = survey.problem
    for gpu in survey.gpus:
        capability = f"compute capability {gpu.compute_capability // 10}.{gpu.compute_capability % 10}"
        state = f"unusable: {gpu.problem}" if gpu.problem else f"kernels {', '.join(gpu.kernel_paths)}"
        report[f"GPU {gpu.index}"] = f"{gpu.name}, {gpu.total_bytes / 2**30:.1f} GiB, {capability}, {state}"
    if survey.gpus:
        report["cuBLASLt"] = survey.cublas_path or "not found"
    return report


def _version(package: str) -> str:
    import importlib.metadata

    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not found"


def _compiler(name: str, line: int) -> str:
    if shutil.which(name) is None:
        return "not found"
    try:
        return subprocess.run([name, "--version"], capture_output=True, text=True, timeout=10).stdout.splitlines()[line]
    except (OSError, IndexError, subprocess.TimeoutExpired):
        return "does not run"
