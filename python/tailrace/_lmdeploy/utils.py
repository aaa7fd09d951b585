"""`lmdeploy.utils`."""

import logging
import os
from typing import NoReturn

from tailrace import _core
from tailrace._loading.hub import model_folder
from tailrace._loading.libraries import library_folders
from tailrace._log import logger
from tailrace._options import one_of

__all__ = ["get_logger", "get_model", "is_bf16_supported", "serialize_state_dict"]


def get_logger(
    name: str | None = None,
    log_file: str | os.PathLike[str] | None = None,
    log_level: int | str | None = None,
    file_mode: str = "a",
    log_formatter: str | None = None,
) -> logging.Logger:
    """The name `lmdeploy` gives Tailrace's own logger. Any other starts at INFO, and writes to standard error."""
    found = logger if name and name.partition(".")[0] == "lmdeploy" else logging.getLogger(name)
    if log_level is not None or not (found.handlers or found.level):
        found.setLevel(logging.INFO if log_level is None else log_level)
    added: list[logging.Handler] = []
    # Our own handler falls silent once there is another, so a file needs a console beside it.
    lacks_console = not any(type(handler) is logging.StreamHandler for handler in found.handlers)
    if lacks_console and (log_file or log_formatter or not found.hasHandlers()):
        added.append(logging.StreamHandler())
        found.propagate = False
    files = [handler.baseFilename for handler in found.handlers if isinstance(handler, logging.FileHandler)]
    if log_file and os.path.abspath(log_file) not in files:  # noqa: PTH100 - As FileHandler spells it.
        added.append(logging.FileHandler(log_file, file_mode, encoding="utf-8"))
    for handler in added:
        found.addHandler(handler)
    for handler in found.handlers if log_formatter else added:
        handler.setFormatter(logging.Formatter(log_formatter or "%(asctime)s %(name)s: %(levelname)s: %(message)s"))
    return found


def get_model(
    pretrained_model_name_or_path: str,
    download_dir: str | None = None,
    revision: str | None = None,
    token: str | None = None,
) -> str:
    """The folder of a model, with the files that a load needs."""
    if token is not None:
        raise _core.InvalidArgumentError("get_model takes no token; set HF_TOKEN in the environment")
    return str(model_folder(pretrained_model_name_or_path, weights=True, download_dir=download_dir, revision=revision))


def is_bf16_supported(device_type: str = "cuda") -> bool:
    one_of("auto", "cuda", "cpu").check("device_type", device_type)
    if device_type == "cpu":
        return True
    gpus = _core.survey_cuda(library_folders()).gpus
    return gpus[0].compute_capability >= 80 if gpus else device_type == "auto"


def serialize_state_dict(state_dict: object) -> NoReturn:
    raise _core.InvalidArgumentError(
        "serialize_state_dict makes a pickle, which no Tailrace server opens; POST safetensors.torch.save(state_dict) "
        "to /update_weights?finished=true, with the Content-Type application/octet-stream"
    )
