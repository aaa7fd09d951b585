"""Quick runs of the quantiser."""

import pytest
import torch

from tailrace._loading.progress import Progress
from tailrace.lite._job import Settings, quantize
from tailrace.lite._running import Hardware


def quantized(source, folder, device="cpu", **settings):
    settings = {"calib_samples": 16, "calib_seqlen": 64} | settings
    return quantize(Settings(model=source, work_dir=folder, **settings), Hardware.named(device, None))


def interrupted(monkeypatch, after, *arguments, **settings):
    def update(progress, done):
        if progress._unit == "layers" and done == after:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Progress, "update", update)
        quantized(*arguments, **settings)


def mean_kl(expected, found):
    expected, found = (torch.as_tensor(logits).double().log_softmax(-1) for logits in (expected, found))
    return (expected.exp() * (expected - found)).sum(-1).mean().item()


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}
