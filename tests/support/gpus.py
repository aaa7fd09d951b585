"""For tests that need a GPU's real memory."""

import contextlib

import pytest
import torch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no NVIDIA GPU is visible to PyTorch")


def free_bytes():
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


@contextlib.contextmanager
def only_free(size):
    """Makes the GPU look like a smaller one."""
    if free_bytes() < size:
        pytest.skip(f"the GPU has less than {size / 1e9:.0f} GB free")
    ballast = torch.empty(free_bytes() - int(size), dtype=torch.uint8, device="cuda")
    try:
        yield
    finally:
        del ballast
        torch.cuda.empty_cache()
