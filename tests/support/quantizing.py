"""Quick runs of the quantiser."""

import json

import pytest
import torch
from safetensors.torch import load_file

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


def undeclared_linears(folder):
    """The 16-bit matrices that another engine would take for quantised ones."""
    kept = json.loads((folder / "config.json").read_text())["quantization_config"]["modules_to_not_convert"]
    tensors = {name: values for file in folder.glob("*.safetensors") for name, values in load_file(file).items()}
    matrices = (name for name, values in tensors.items() if name.endswith(".weight") and values.dim() == 2)
    return [name for name in matrices if not any(f".{module}." in f".{name}" for module in (*kept, "embed_tokens"))]
