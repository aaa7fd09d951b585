"""The engine in a process that uses the GPU for other work too."""

import contextlib
import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support.checkpoints import Recipe, write_checkpoint
from support.gpus import needs_gpu
from support.matching import open_engine, random_prompts
from support.requests import make_request, run

pytestmark = [pytest.mark.gpu, needs_gpu]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), Recipe())


def answers(engine):
    """Each size of batch has a CUDA graph of its own."""
    prompts = random_prompts([5] * 8, Recipe.vocabulary)
    batches = (run(engine, *(make_request(prompt, max_new_tokens=8) for prompt in prompts[:n])) for n in range(1, 9))
    return [(update.error_message, update.token_ids) for batch in batches for update in batch]


def test_another_thread_may_synchronize_the_gpu(folder):
    with open_engine(folder, "cuda", max_batch_size=8) as engine:
        undisturbed = answers(engine)
    done = threading.Event()

    def synchronize():
        while not done.is_set():
            with contextlib.suppress(RuntimeError):  # CUDA refuses it while any CUDA stream is capturing.
                torch.cuda.synchronize()

    with open_engine(folder, "cuda", max_batch_size=8) as engine, ThreadPoolExecutor(1) as pool:
        pool.submit(synchronize)
        try:
            assert answers(engine) == undisturbed
        finally:
            done.set()


def test_a_thread_keeps_its_current_gpu(folder):
    """With one GPU, the thread that had none is the one that could change."""

    def current_context():
        context = ctypes.c_void_p()
        ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context))
        return context.value

    def contexts():
        with open_engine(folder, "cuda", max_batch_size=8) as engine:
            opened = current_context()
            answers(engine)
        return opened, current_context()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(contexts).result() == (None, None)
    torch.zeros(1, device="cuda")
    own = current_context()
    assert own and contexts() == (own, own)
