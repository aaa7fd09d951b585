"""Small hybrids that transformers builds, saved in the published layouts, and their MTP heads."""

import json
import math

import pytest
import torch
from safetensors.torch import save_file

from support.drafter_references import Proposal
from support.expert_checkpoints import routed_model
from support.saved_models import sharp_model

LINEAR, FULL = "linear_attention", "full_attention"
# The least that a GPU runs.
SIZES = {
    "hidden_size": 256,
    "intermediate_size": 384,
    "layer_types": [LINEAR, FULL, LINEAR],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "num_attention_heads": 4,
}
# For the CPU alone.
TINY = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "head_dim": 16,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
_KEPT_IN_16_BITS = ("gate.weight", "in_proj_a.weight", "in_proj_b.weight", "in_proj_ba.weight", "fc.weight")


def experts(count, chosen, size=128):
    sizes = {"moe_intermediate_size": size, "shared_expert_intermediate_size": 128}
    return {"num_experts": count, "num_experts_per_tok": chosen, **sizes}


def hybrid_model(model_type, dtype=torch.float16, **fields):
    """In f32, with values that `dtype` holds."""
    pytest.importorskip(f"transformers.models.{model_type.removesuffix('_text')}")
    fields = SIZES | fields
    fields["num_hidden_layers"] = len(fields["layer_types"])
    model = (routed_model if "num_experts" in fields else sharp_model)(model_type, dtype, **fields)
    routed = sum(hasattr(layer.mlp, "experts") for layer in model.model.layers) * fields.get("num_experts", 0)
    for name, values in model.named_parameters():
        if "norm" in name and "linear_attn" not in name:
            values -= 1
        elif name.endswith("A_log"):  # Memories of one token to hundreds.
            values.copy_(torch.linspace(-4, 0, len(values)).roll(1))
        elif name.endswith("dt_bias"):
            values.copy_(torch.tensor([-3, 2]).repeat(len(values))[: len(values)])
        elif name.endswith(("in_proj_a.weight", "in_proj_ba.weight")):
            values *= 3
        elif name.endswith("conv1d.weight"):
            values /= values.std()
        elif name.endswith("out_proj.weight"):  # As `routed_model` does for attention.
            values[:routed] /= 256
        values.copy_(values.to(dtype))
    return model


class Mtp(torch.nn.Module):
    """An MTP head of transformers' modules. It serves where `drafter_references` do."""

    def __init__(self, target, dtype=torch.float16, **fields):
        super().__init__()
        width, count = target.config.hidden_size, fields.get("num_experts", 0)
        self.body = hybrid_model(target.config.model_type, dtype, **fields | {"layer_types": [FULL]}).model
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = (
            type(self.body.norm)(width, target.config.rms_norm_eps) for _ in range(2)
        )
        self.fc = torch.nn.Linear(2 * width, width, bias=False)
        self.draw_outer_weights(target, count, 0, dtype)

    def draw_outer_weights(self, target, count, neutral, dtype):
        """`count` is that of the experts, and `neutral` the weight with which a norm does not scale."""
        width = target.config.hidden_size
        self.requires_grad_(False)
        normal = torch.randn(width + 3, 2 * width, generator=torch.Generator().manual_seed(1))
        self.fc.weight.copy_(normal[:width] / math.sqrt(2 * width))
        self.pre_fc_norm_embedding.weight.copy_(neutral + 0.3 * normal[-1, :width])
        self.pre_fc_norm_hidden.weight.copy_(neutral + 0.3 * normal[-2, :width])
        self.body.norm.weight.copy_((1 - neutral + target.model.norm.weight) * normal[-3, :width].sign() - 1 + neutral)
        # Its router's channels come straight from the embedding, where they are evenly spaced.
        self.fc.weight[:count] = torch.eye(count, 2 * width)
        self.pre_fc_norm_embedding.weight[:count] = neutral
        for values in self.parameters():
            values.copy_(values.to(dtype))
        self.target = target
        self.head_tokens = torch.arange(target.config.vocab_size)

    def tensors(self):
        own = ((name, values) for name, values in self.named_parameters() if not name.startswith("target."))
        return {f"mtp.{name.removeprefix('body.')}": values for name, values in own if "embed_tokens" not in name}

    @torch.inference_mode()
    def streams(self, tokens):
        return self.target.model(torch.tensor([tokens]), use_cache=False).last_hidden_state[0]

    @torch.inference_mode()
    def propose(self, tokens, count, following=None, streams=None):
        """Row t pairs the target's state at t with token t + 1. A draft's row takes the last row's output instead."""
        states = (self.streams(tokens) if streams is None else streams)[: len(tokens) - 1]
        tokens, rows = tokens[1:], []
        for index in range(count):
            embedded = self.pre_fc_norm_embedding(self.target.model.embed_tokens.weight[tokens])
            joined = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(states)], 1))
            state = self.body(inputs_embeds=joined[None], use_cache=False).last_hidden_state[0, -1:]
            rows.append(self.target.lm_head(state))
            tokens = [*tokens, following[index] if following else int(rows[-1].argmax())]
            states = torch.cat([states, state])
        logits = torch.cat(rows)
        return Proposal(logits, logits, logits.argmax(1).tolist())


def _one_by_one(tensors):
    """The results are views, so a change to one reaches the model."""
    for name, values in tensors.items():
        stem, _, part = name.rpartition(".")
        if not stem.endswith("experts"):
            yield name, values
            continue
        names = ["gate_proj", "up_proj"] if part == "gate_up_proj" else [part]
        for expert, matrix in enumerate(values):
            for each, half in zip(names, matrix.chunk(len(names)), strict=True):
                yield f"{stem}.{expert}.{each}.weight", half


def save_hybrid(model, folder, dtype=torch.float16, scheme=None, fused=False, body="model.", mtp=None, kept=()):
    """Leaves `model` and `mtp` with the weights that the files stand for."""
    weights = dict(model.named_parameters()) | (mtp.tensors() if mtp else {})
    tensors = {}
    for own_name, values in weights.items() if fused else _one_by_one(weights):
        name = own_name.replace("model.", body, 1)
        if scheme and ".layers." in name and values.dim() == 2 and not name.endswith(_KEPT_IN_16_BITS + kept):
            stem = name.removesuffix(".weight")
            parts, rounded = scheme.quantize(stem.rpartition(".")[0], values, dtype)
            values.copy_(rounded)
            tensors |= {f"{stem}.{part}": stored.contiguous().clone() for part, stored in parts.items()}
        else:
            tensors[name] = values.to(torch.float32 if name.endswith("A_log") else dtype, copy=True)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = model.config.to_dict() | {"dtype": str(dtype).removeprefix("torch."), "mtp_num_hidden_layers": 1}
    (folder / "config.json").write_text(
        json.dumps(config | ({"quantization_config": scheme.config()} if scheme else {}))
    )
    return folder
