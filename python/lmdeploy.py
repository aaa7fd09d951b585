"""LMDeploy's import names, answered by Tailrace.

This is one module, not a package, so that a real `lmdeploy/` installed beside it wins the import and loses no file.
"""

import functools
import importlib.machinery
import inspect
import sys
import types
from typing import Any, NoReturn

import tailrace
from tailrace import (
    ChatTemplateConfig,
    GenerationConfig,
    Pipeline,
    PytorchEngineConfig,
    SpeculativeConfig,
    Tokenizer,
    TurbomindEngineConfig,
    VisionConfig,
    pipeline,
    vision,
)
from tailrace import lite as _lite
from tailrace._engine_config import QuantPolicy
from tailrace._generation_config import EngineGenerationConfig
from tailrace._log import notice
from tailrace.server.api_client import APIClient, get_model_list
from tailrace.server.keys import find_keys

__all__ = [
    "ChatTemplateConfig",
    "EngineGenerationConfig",
    "GenerationConfig",
    "Pipeline",
    "PytorchEngineConfig",
    "SpeculativeConfig",
    "Tokenizer",
    "TurbomindEngineConfig",
    "VisionConfig",
    "__version__",
    "client",
    "pipeline",
    "serve",
    "version_info",
]

# The newest LMDeploy whose interface we answer to, since scripts choose their calls by it.
version_info = (0, 16, 0)
__version__ = f"{'.'.join(map(str, version_info))}+tailrace.{tailrace.__version__}"


def serve(*arguments: Any, **keywords: Any) -> APIClient:
    """As `tailrace.serve`, but with a key and no `server_name` it listens on every interface."""
    call = inspect.signature(tailrace.serve).bind(*arguments, **keywords)
    given = call.arguments
    given["api_keys"] = find_keys(given.get("api_keys"), given.pop("api_keys_file", None))
    if given.get("server_name") is None:
        if given["api_keys"]:
            given["server_name"] = "0.0.0.0"
        else:  # Said here, as the server's own log shows only errors by default.
            notice("only this machine can connect; to let others in, pass api_keys or server_name")
    return tailrace.serve(*call.args, **call.kwargs)


def client(api_server_url: str = "http://127.0.0.1:23333", api_key: str | None = None) -> APIClient:
    return APIClient(api_server_url, api_key)


def _run() -> NoReturn:
    from tailrace.cli import run

    run("lmdeploy")


def _named(*things: Any) -> dict[str, Any]:
    return {thing.__name__: thing for thing in things}


_MEDIA_FUNCTIONS = _named(
    vision.load_image,
    vision.load_image_from_base64,
    vision.encode_image_base64,
    vision.load_video,
    vision.encode_video_base64,
)
_SUBMODULES = {
    "api": _named(pipeline, serve, client),
    "cli": {"run": _run},
    "lite": {},
    "lite.apis": {},
    "lite.apis.auto_awq": _named(_lite.auto_awq),
    "lite.apis.gptq": _named(_lite.auto_gptq),
    "messages": _named(GenerationConfig, EngineGenerationConfig, TurbomindEngineConfig, PytorchEngineConfig)
    | _named(VisionConfig, SpeculativeConfig, QuantPolicy, tailrace.Response),
    "model": _named(tailrace.BaseChatTemplate, ChatTemplateConfig) | {"MODELS": tailrace.MODELS},
    "pipeline": _named(Pipeline),
    "serve": {},
    "serve.openai": {},
    "serve.openai.api_client": _named(APIClient, get_model_list),
    "tokenizer": _named(Tokenizer, tailrace.DetokenizeState),
    "version": {"__version__": __version__, "version_info": version_info},
    "vl": _MEDIA_FUNCTIONS,
    "vl.constants": {"IMAGE_TOKEN": vision.IMAGE_TOKEN},
    "vl.utils": _MEDIA_FUNCTIONS,
}
# Each is a file of `tailrace._lmdeploy`. Some need NumPy or pydantic, which a plain import must not wait for.
_LAZY_SUBMODULES = {
    "cli.utils": "arguments",
    "profiler": "profiler",
    "serve.openai.protocol": "protocol",
    "utils": "utils",
}


def _lazy_member(submodule: str, name: str) -> Any:
    if name == "__all__" or not name.startswith("_"):
        module = importlib.import_module(f"tailrace._lmdeploy.{_LAZY_SUBMODULES[submodule]}")
        if hasattr(module, name):
            return getattr(module, name)
        if name == "__all__":
            return [member for member in vars(module) if member[0].isupper()]
    raise AttributeError(f"lmdeploy.{submodule} has no {name}, as Tailrace answers to lmdeploy here")


class _OtherSubmodules:
    """Says why an import fails, where Python would only say that there is no such module."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if path is __path__ and name.startswith("lmdeploy."):
            message = f"{name} cannot be imported: Tailrace answers to lmdeploy here, and has no such module"
            raise ModuleNotFoundError(message, name=name)


def _install_submodules() -> None:
    listed = {name: members | {"__all__": list(members)} for name, members in _SUBMODULES.items()}
    lazy = {name: {"__getattr__": functools.partial(_lazy_member, name)} for name in _LAZY_SUBMODULES}
    for name, members in (listed | lazy).items():
        module = types.ModuleType(f"lmdeploy.{name}")
        vars(module).update(members, __spec__=importlib.machinery.ModuleSpec(module.__name__, None))
        sys.modules[module.__name__] = module
        package, _, last = name.rpartition(".")
        parent = vars(sys.modules[f"lmdeploy.{package}"]) if package else globals()
        parent.setdefault("__path__", __path__)
        parent.setdefault(last, module)  # `pipeline` stays the function.
    vars(serve)["openai"] = sys.modules["lmdeploy.serve.openai"]
    sys.meta_path.append(_OtherSubmodules)


if __name__ == "__main__":
    _run()
__path__: list[str] = []
_install_submodules()
