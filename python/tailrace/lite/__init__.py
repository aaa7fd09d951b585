"""The quantiser, under LMDeploy's names. docs/quantising.md describes the parameters."""

import os
from typing import Any

from tailrace._log import notice, show

__all__ = ["auto_awq", "auto_gptq"]

_Path = str | os.PathLike[str]


def auto_awq(
    model: _Path,
    work_dir: _Path = "./work_dir",
    calib_dataset: _Path | None = None,
    calib_samples: int = 64,
    batch_size: int = 1,
    calib_seqlen: int = 256,
    w_bits: int = 4,
    w_sym: bool = False,
    w_group_size: int = 128,
    search_scale: bool | None = None,
    device: str = "auto",
    revision: str | None = None,
    dtype: str = "auto",
    download_dir: _Path | None = None,
    trust_remote_code: bool = False,
    *,
    num_threads: int | None = None,
    overwrite: bool = False,
) -> None:
    """Writes a 4-bit AWQ copy of the model to `work_dir`, checks that it runs, and prints how close it is."""
    _run("awq", **locals())


def auto_gptq(
    model: _Path,
    work_dir: _Path = "./work_dir",
    w_bits: int = 4,
    w_group_size: int = 128,
    calib_dataset: _Path | None = None,
    calib_samples: int = 64,
    calib_seqlen: int = 256,
    batch_size: int = 1,
    dtype: str = "auto",
    revision: str | None = None,
    trust_remote_code: bool = False,
    *,
    device: str = "auto",
    download_dir: _Path | None = None,
    num_threads: int | None = None,
    overwrite: bool = False,
) -> None:
    """As `auto_awq`, in GPTQ's layout, which is symmetric."""
    _run("gptq", **locals())


def _run(
    format: str,
    *,
    device: str,
    num_threads: int | None,
    batch_size: int,
    trust_remote_code: bool,
    search_scale: bool | None = None,
    **settings: Any,
) -> None:
    # Imported here, so that a program that only runs models does not wait for the quantiser.
    from tailrace.lite._job import Settings, quantize
    from tailrace.lite._running import Hardware

    if batch_size != 1:
        notice("batch_size tunes LMDeploy's internals and has no effect here")
    if search_scale is not None and not search_scale:
        notice("search_scale is off, but has no effect here: scales are always searched, which costs little")
    show(quantize(Settings(format=format, **settings), Hardware.named(device, num_threads)))
