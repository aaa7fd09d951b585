"""scikit-build-core's build backend, with a check of the compiler and the choice of a CUDA toolkit added."""

import os
from typing import Any

from scikit_build_core import build as base
from scikit_build_core.build import (
    build_sdist,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

import cuda_toolkit
import host_compiler

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

Settings = dict[str, Any] | None


def _toolkit_requirements() -> list[str]:
    host_compiler.check()  # Before pip fetches a toolkit.
    return [cuda_toolkit.PYPI_REQUIREMENT] if cuda_toolkit.choose().setting is None else []


def _point_at_toolkit() -> None:
    host_compiler.check()
    choice = cuda_toolkit.choose()
    print(f"Building Tailrace with {choice.reason}.", flush=True)
    os.environ["TAILRACE_CUDA"] = choice.setting or cuda_toolkit.pypi_folder()


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return base.get_requires_for_build_wheel(config_settings) + _toolkit_requirements()


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    return base.get_requires_for_build_editable(config_settings) + _toolkit_requirements()


def build_wheel(wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None) -> str:
    _point_at_toolkit()
    return base.build_wheel(wheel_directory, config_settings, metadata_directory)


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    _point_at_toolkit()
    return base.build_editable(wheel_directory, config_settings, metadata_directory)
