import functools
import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")

# A run started in the background ignores Ctrl-C, and would pass that on to the processes that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# These start first, so that no worker is left with one of them while the others are idle.
SLOWEST_FILES = ("test_replicas.py", "test_smolvlm.py", "test_docs.py", "test_server_process.py", "test_nodes.py")


def pytest_configure(config):
    config.option.loadscopereorder = False  # pytest-xdist would start with the files that have the most tests.


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in SLOWEST_FILES)


@pytest.fixture(scope="session", autouse=True)
def _own_weight_cache(tmp_path_factory):
    os.environ["TAILRACE_CACHE_DIR"] = str(tmp_path_factory.mktemp("packed"))


@functools.cache
def _survey():
    from tailrace import _core
    from tailrace._loading.libraries import library_folders

    return _core.survey_cuda(library_folders())


def _why_not(kernel_path):
    survey = _survey()
    if not survey.gpus:
        return survey.problem or "no NVIDIA GPU is visible"
    gpu = survey.gpus[0]
    if kernel_path not in gpu.kernel_paths:
        return gpu.problem or f"the {gpu.name} cannot run the {kernel_path} kernels"
    return None


@pytest.fixture(params=["cpu", *(pytest.param(path, marks=pytest.mark.gpu) for path in ("sm80", "sm90"))])
def device(request, monkeypatch):
    """The value for `device=`: once for the CPU, and once for each CUDA kernel path."""
    if request.param == "cpu":
        return "cpu"
    if reason := _why_not(request.param):
        pytest.skip(reason)
    monkeypatch.setenv("TAILRACE_KERNELS", request.param)
    return "cuda"


def _real_model(name):
    """Its folder. An offline machine keeps it under TAILRACE_TEST_MODELS."""
    if models := os.environ.get("TAILRACE_TEST_MODELS"):
        folder = Path(models) / name.split("/")[1]
        if not folder.is_dir():
            pytest.skip(f"TAILRACE_TEST_MODELS has no {folder.name}")
        return folder
    from tailrace._loading.hub import model_folder

    return model_folder(name, weights=True)


@pytest.fixture(scope="session")
def real_model():
    """Gives the folder of a Hub id."""
    return _real_model


@pytest.fixture(scope="session")
def smollm2():
    return _real_model(SMOLLM2)


@pytest.fixture(scope="session")
def smollm3():
    return _real_model("HuggingFaceTB/SmolLM3-3B")


@pytest.fixture(scope="session")
def smolvlm():
    return _real_model("HuggingFaceTB/SmolVLM-256M-Instruct")


@pytest.fixture(scope="session")
def shared_checkpoints():
    """Published configs and tokenizers, which cannot be kept in this repository."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "checkpoints"
    if not folder.is_dir():
        pytest.skip("there is no ../shared/checkpoints beside the checkout")
    return folder
