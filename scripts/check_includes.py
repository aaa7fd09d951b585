"""Checks that includes point one way among the folders of src/, and that only src/cuda/ includes CUDA."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# What each folder may include, besides itself and the public headers.
ALLOWED = {
    "base": "",
    "checkpoint": "base",
    "device": "base",
    "cluster": "base device",
    "cpu": "base device",
    "cuda": "base device",
    "backends": "base device cpu cuda",
    "layers": "base device",
    "models": "base device checkpoint layers",
    "engine": "base device backends cluster layers models",
    "quantize": "base device checkpoint backends layers models engine",
    "bindings": "base device checkpoint backends cluster layers models engine quantize",
}
_INCLUDE = re.compile(r'^#\s*include\s*(["<])([^">]+)', re.MULTILINE)
_TOOLKIT = re.compile(r"cuda|cublas|nccl")


def _objection(file: str, bracket: str, header: str) -> str | None:
    folder, target = file.split("/")[0], header.split("/")[0]
    is_cuda_free = folder != "cuda" or file.startswith("cuda/sizes/")
    if bracket == "<":
        return "it must build without CUDA" if is_cuda_free and _TOOLKIT.match(header) else None
    if target == "cuda" and file.startswith("cuda/sizes/") and not header.startswith("cuda/sizes/"):
        return "it must build without CUDA"
    allowed = [folder, *ALLOWED.get(folder, "").split()]
    return None if target in (*allowed, "tailrace") else f"{folder}/ may include only {', '.join(allowed)}"


def faults(source: Path) -> Iterator[str]:
    for path in sorted(source.rglob("*")):
        if path.suffix in (".h", ".cpp", ".cuh", ".cu"):
            for bracket, header in _INCLUDE.findall(path.read_text()):
                if objection := _objection(path.relative_to(source).as_posix(), bracket, header):
                    yield f"{path} includes {header}, but {objection}"


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path("src"))) or None)
