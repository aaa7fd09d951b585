"""The server's own options; the model's are in the engine config."""

import dataclasses
import ipaddress
import json
import re
from pathlib import Path
from typing import Any

from tailrace._core import InvalidArgumentError
from tailrace._generation_config import GenerationConfig
from tailrace._log import FORMATS
from tailrace._options import BOOLEAN, TEXT, WORDS, Options, Rule, integer, list_of, number, one_of, option, unsupported
from tailrace.text.files import read_text

_SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_HOST = r"([\w-]+(\.[\w-]+)*\.?|\[[\da-f:.]+\])(:\d+)?"


def _is_network(word: object) -> bool:
    try:
        return isinstance(word, str) and bool(ipaddress.ip_network(word, strict=False))
    except ValueError:
        return False


def _matching(pattern: str, expected: str) -> Rule:
    flags = re.ASCII | re.IGNORECASE
    return Rule(lambda word: isinstance(word, str) and bool(re.fullmatch(pattern, word, flags)), expected)


_NETWORKS = list_of(Rule(_is_network, "an IP address, or a network such as 10.0.0.0/8"))
_HOSTS = list_of(_matching(rf"\*|{_HOST}", "a name such as llm.example.com, with no scheme or path, or *"))
_ORIGINS = list_of(_matching(rf"\*|null|[\w+.-]+://({_HOST}/?)?", "an origin such as https://example.com:8443, or *"))
_ADDRESS = _matching(r"(?s).*\S.*", "an address to listen on, such as 0.0.0.0 for every interface")
_NAMES = Rule(lambda value: TEXT.holds(value) or list_of(TEXT).holds(value), "a name, or a list of names")
_ROOT_PATH = _matching(r"(/(?!\.+(/|$))[\w.~-]+)*/?", "a path such as /llm, with no host")
_COLLECTOR = _matching(
    rf"https?://{_HOST}(/\S*)?", "a collector's OTLP address for HTTP, such as http://localhost:4318"
)
# Under one of these, a path could be read both with the root path and without it.
_ROUTE_STARTS = re.compile(
    r"/(v1|anthropic|nodes|chat|generate|health|metrics|openapi\.json|redoc|terminate|(de)?tokenize|tokenizer_info|version"
    r"|get_ppl|abort_request|sleep|wake_?up|is_sleeping|update_weights|reset_prefix_cache"
    r"|v2|rerank|classify|pooling)(/|$)"
)


def canonical_origin(origin: str) -> str:
    """As a browser sends it."""
    origin = re.sub(r"(?<!/)/$", "", origin.lower())
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


@dataclasses.dataclass(kw_only=True)
class ServerSettings(Options):
    server_name: str | None = option(None, _ADDRESS)  # None is loopback.
    server_port: int = option(23333, integer(0, 65535))
    served_name: str | list[str] | None = option(None, _NAMES)
    root_path: str | None = option(None, _ROOT_PATH)
    api_keys: list[str] | None = option(None, WORDS)
    ssl: bool = option(False, BOOLEAN)
    allowed_hosts: list[str] | None = option(None, _HOSTS)
    trusted_proxies: list[str] | None = option(None, _NETWORKS)
    allow_nodes_from: list[str] | None = option(None, _NETWORKS)
    allow_origins: list[str] | None = option(None, _ORIGINS)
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
    log_format: str = option("text", one_of(*FORMATS))
    otlp_traces_endpoint: str | None = option(None, _COLLECTOR)
    proxy_url: str | None = option(None, TEXT)
    allow_terminate_by_client: bool = option(False, BOOLEAN)
    enable_abort_handling: bool = option(False, BOOLEAN)
    enable_training_routes: bool = option(False, BOOLEAN)
    enable_adapter_routes: bool = option(False, BOOLEAN)
    allowed_weight_folders: list[str] | None = option(None, WORDS)

    qos_config_path: str | None = unsupported(None, "queues for each user", "")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.allow_credentials and {"*", "null"} & set(map(canonical_origin, self.allow_origins or ())):
            raise InvalidArgumentError(
                "--allow-credentials with a wildcard would let every site act as its visitors; name each origin in "
                "--allow-origins"
            )
        if self.allow_nodes_from and self.api_keys:
            raise InvalidArgumentError(
                "--allow-nodes-from is for a proxy with no key; servers join this one by its key"
            )
        if self.allowed_weight_folders and not (self.enable_training_routes or self.enable_adapter_routes):
            raise InvalidArgumentError(
                "--allowed-weight-folders is for routes that are off; add --enable-training-routes or "
                "--enable-adapter-routes"
            )
        if self.enable_adapter_routes and not self.allowed_weight_folders:
            raise InvalidArgumentError("--enable-adapter-routes needs --allowed-weight-folders, to load adapters from")
        if taken := _ROUTE_STARTS.match(self.root_path or ""):
            raise InvalidArgumentError(
                f"--root-path begins with /{taken[1]}, as the server's own routes do; give only what comes before "
                "those, such as /llm for /llm/v1/models"
            )
        names = self.served_names()
        if repeated := [name for name in names if names.count(name) > 1]:
            raise InvalidArgumentError(f"--model-name has {repeated[0]!r} twice; give each name once")

    def served_names(self) -> list[str]:
        """The first is the model's own, for logs and metrics."""
        names = [self.served_name] if isinstance(self.served_name, str) else self.served_name or []
        return list(filter(None, names))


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
