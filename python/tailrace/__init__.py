"""A C++ and CUDA engine for large language models, behind LMDeploy's interface."""

from tailrace._core import CheckpointError, DeviceError, InvalidArgumentError, OutOfMemoryError, TailraceError
from tailrace._engine_config import PytorchEngineConfig, SpeculativeConfig, TurbomindEngineConfig, VisionConfig
from tailrace._generation_config import GenerationConfig
from tailrace._pipeline import Pipeline, pipeline
from tailrace._pooling.calls import RankedDocument
from tailrace._response import Response
from tailrace._session import Session
from tailrace._version import __version__
from tailrace.server.api_client import APIClient
from tailrace.server.child import serve
from tailrace.text.template_config import ChatTemplateConfig
from tailrace.text.templates import MODELS, BaseChatTemplate
from tailrace.text.tokenizer import DetokenizeState, Tokenizer

__all__ = [
    "MODELS",
    "APIClient",
    "BaseChatTemplate",
    "ChatTemplateConfig",
    "CheckpointError",
    "DetokenizeState",
    "DeviceError",
    "GenerationConfig",
    "InvalidArgumentError",
    "OutOfMemoryError",
    "Pipeline",
    "PytorchEngineConfig",
    "RankedDocument",
    "Response",
    "Session",
    "SpeculativeConfig",
    "TailraceError",
    "Tokenizer",
    "TurbomindEngineConfig",
    "VisionConfig",
    "__version__",
    "pipeline",
    "serve",
]
