"""Where PyPI's NVIDIA packages keep the libraries that the engine opens."""

import importlib.util
from pathlib import Path


def library_folders() -> list[str]:
    spec = importlib.util.find_spec("nvidia")
    roots = (spec and spec.submodule_search_locations) or []
    folders = (Path(root, package, "lib") for root in roots for package in ("cublas", "cu13", "nccl"))
    return [str(folder) for folder in folders if folder.is_dir()]
