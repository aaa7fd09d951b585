"""4-bit weights in PyTorch, sharing no code with the engine: unpacking our files, and LMDeploy's default recipe."""

from pathlib import Path

import torch
from safetensors.torch import load_file


def _nibbles(words: torch.Tensor) -> torch.Tensor:
    return (words[..., None] >> torch.arange(0, 32, 4)) & 15


def unpacked(folder: Path) -> dict[str, torch.Tensor]:
    """An AWQ or GPTQ checkpoint's tensors, as those of a float32 one."""
    tensors = {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
    for linear in [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]:
        words, zero_words, scales = (tensors.pop(f"{linear}.{part}") for part in ("qweight", "qzeros", "scales"))
        groups = tensors.pop(f"{linear}.g_idx", None)
        if groups is None:
            levels, zeros = (_nibbles(each)[..., [0, 4, 1, 5, 2, 6, 3, 7]].flatten(1) for each in (words, zero_words))
            groups = torch.arange(len(levels)) // (len(levels) // len(scales))
        else:
            levels, zeros = _nibbles(words).transpose(1, 2).flatten(0, 1), _nibbles(zero_words).flatten(1) + 1
        tensors[f"{linear}.weight"] = ((levels - zeros[groups]) * scales[groups].float()).T
    return {name: tensor.float() for name, tensor in tensors.items()}


def load_unpacked(model: torch.nn.Module, folder: Path) -> None:
    tensors = unpacked(folder)
    tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"])
    model.load_state_dict(tensors)


def _input_peaks(model: torch.nn.Module, samples: torch.Tensor) -> dict[torch.nn.Module, torch.Tensor]:
    peaks: dict[torch.nn.Module, torch.Tensor] = {}

    def note(linear: torch.nn.Module, inputs: tuple[torch.Tensor]) -> None:
        own = inputs[0].abs().amax((0, 1))
        peaks[linear] = torch.maximum(own, peaks.get(linear, own))

    linears = [module for module in model.model.layers.modules() if isinstance(module, torch.nn.Linear)]
    hooks = [linear.register_forward_pre_hook(note) for linear in linears]
    for batch in samples.split(8):
        model.model(batch, use_cache=False)
    for hook in hooks:
        hook.remove()
    return peaks


def _smooth(before: torch.nn.Module, linears: list[torch.nn.Module], peaks: torch.Tensor, group_size: int) -> None:
    groups = torch.cat([linear.weight for linear in linears]).abs().unflatten(1, (-1, group_size))
    sizes = (groups / groups.amax(2, keepdim=True)).flatten(1).mean(0)
    factors = (peaks / sizes).sqrt().clamp(min=1e-4)
    factors /= (factors.max() * factors.min()).sqrt()
    for parameter in before.parameters():
        parameter /= factors if parameter.dim() == 1 else factors[:, None]
    for linear in linears:
        linear.weight *= factors


def quantize_plainly(
    weight: torch.Tensor, group_size: int, scale_type: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The levels, zero points and scales of each output's groups. `scale_type` holds the scales exactly."""
    groups = weight.unflatten(1, (-1, group_size))
    low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    scales = ((high - low).clamp(min=1e-5) / 15).to(scale_type).to(weight.dtype)
    zeros = (-low / scales).round().clamp(0, 15)
    return ((groups / scales).round() + zeros).clamp(0, 15).to(torch.uint8), zeros, scales


def round_plainly(weight: torch.Tensor, group_size: int) -> torch.Tensor:
    levels, zeros, scales = quantize_plainly(weight, group_size, weight.dtype)
    return ((levels - zeros) * scales).flatten(1)


@torch.inference_mode()
def quantize_as_lmdeploy(model: torch.nn.Module, samples: torch.Tensor, group_size: int) -> None:
    """In place, for Llama's layout: smoothing at the power 0.5 of each input's peak, then plain rounding."""
    peaks = _input_peaks(model, samples)
    for layer in model.model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        steps = [
            (layer.input_layernorm, [attention.q_proj, attention.k_proj, attention.v_proj]),
            (layer.post_attention_layernorm, [mlp.gate_proj, mlp.up_proj]),
            (mlp.up_proj, [mlp.down_proj]),
        ]
        if attention.v_proj.out_features == attention.o_proj.in_features:  # It skips heads that share a KV head.
            steps.append((attention.v_proj, [attention.o_proj]))
        for before, linears in steps:
            _smooth(before, linears, peaks[linears[0]], group_size)
    for linear in peaks:
        linear.weight.copy_(round_plainly(linear.weight, group_size))
