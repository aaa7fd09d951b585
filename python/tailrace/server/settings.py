"""The server's own options; the model's are in the engine config."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from tailrace._core import InvalidArgumentError
from tailrace._generation_config import GenerationConfig
from tailrace._options import BOOLEAN, TEXT, WORDS, Options, integer, number, option, unsupported
from tailrace.text.files import read_text

_SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclasses.dataclass(kw_only=True)
class ServerSettings(Options):
    server_name: str = option("127.0.0.1", TEXT)
    server_port: int = option(23333, integer(0, 65535))
    served_name: str | None = option(None, TEXT)
    api_keys: list[str] | None = option(None, WORDS)
    ssl: bool = option(False, BOOLEAN)
    allow_origins: list[str] | None = option(None, WORDS)
    allow_methods: list[str] | None = option(None, WORDS)
    allow_headers: list[str] | None = option(None, WORDS)
    allow_credentials: bool = option(False, BOOLEAN)
    allowed_media_domains: list[str] | None = option(None, WORDS)
    allowed_media_folders: list[str] | None = option(None, WORDS)
    max_concurrent_requests: int | None = option(None, integer(1))
    max_queued_requests: int = option(8192, integer(0))
    drain_seconds: float = option(30.0, number(0, 86400))
    generation_config: str = option("auto", TEXT)
    tool_call_parser: str | None = option(None, TEXT)
    reasoning_parser: str | None = option(None, TEXT)
    disable_fastapi_docs: bool = option(False, BOOLEAN)
    disable_metrics: bool = option(False, BOOLEAN)
    proxy_url: str | None = option(None, TEXT)
    allow_terminate_by_client: bool = option(False, BOOLEAN)

    qos_config_path: str | None = unsupported(None, "queues for each user", "")
    enable_abort_handling: bool = unsupported(False, "way for a client to stop other requests")


def sampling_defaults(choice: str, model_folder: Path | None) -> dict[str, Any]:
    """What `--generation-config` gives a request that leaves a sampling field out."""
    folder = model_folder if choice == "auto" else Path(choice)
    if choice == "lmdeploy" or folder is None:
        return {}
    path = folder / "generation_config.json"
    if choice == "auto" and not path.is_file():
        return {}
    try:
        stored = json.loads(read_text(path))
        defaults = {name: stored[name] for name in _SAMPLING_DEFAULTS if stored.get(name) is not None}
        if defaults.get("top_k") == -1:
            defaults["top_k"] = 0
        GenerationConfig(**defaults)
    except (OSError, ValueError, AttributeError, RecursionError) as error:
        raise InvalidArgumentError(
            f"{path} cannot give sampling defaults: {error}. Mend it, or pass --generation-config lmdeploy"
        ) from error
    return defaults
