"""Random checkpoints of learned drafters, in their published layouts.

`write_drafter(folder, DRAFTERS["dflash"])` writes a drafter for the model that `write_checkpoint` makes of `TARGET`.
"""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from support.checkpoints import LOGIT_SPREAD, SCORE_SPREAD, Recipe, write_tensors

# With eight layers, EAGLE-3's usual taps are three different streams: 2, 4 and 5.
TARGET = Recipe(layers=8)


@dataclass(frozen=True)
class Drafter:
    """Its sizes, epsilon and RoPE differ from the target's, so that borrowing any of those shows."""

    method: str
    speculators: bool = False  # That library's format, in place of the authors'.
    taps: tuple[int, ...] = ()  # Streams: i is the residual that enters layer i. EAGLE-3 has a default.
    draft_vocabulary: int = 0  # Of a head that covers only some tokens.
    own_embeddings: bool = False
    switches: tuple[str, ...] = ()  # EAGLE's config fields that are true.
    layers: int = 1
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 64
    intermediate_size: int = 512
    epsilon: float = 0.02
    rope_theta: float = 2000.0
    block_size: int = 8
    mask_token: int = 511
    window: int = 0  # Of every layer but the last.
    markov_rank: int = 0
    selector_rank: int = 0  # Makes it DFlash 2.
    seed: int = 1

    @property
    def drafts(self):
        """The most that a block holds, or a usual number for EAGLE."""
        return {"dflash": self.block_size - 1, "dspark": self.block_size}.get(self.method, 3)


_DFLASH = Drafter("dflash", taps=(2, 4, 7), layers=2, heads=8, kv_heads=4)
_DSPARK = replace(_DFLASH, method="dspark", own_embeddings=True, block_size=7, markov_rank=32)
_EAGLE3 = Drafter("eagle3", speculators=True, draft_vocabulary=200, own_embeddings=True)
DRAFTERS = {
    "eagle": Drafter("eagle", own_embeddings=True, switches=("bias",), kv_heads=4),
    "eagle-unbiased": Drafter("eagle", own_embeddings=True),
    "eagle3": Drafter("eagle3", draft_vocabulary=200),
    "eagle3-speculators": replace(_EAGLE3, switches=("norm_before_residual",)),
    "eagle3-norm-before-fc": replace(_EAGLE3, taps=(1, 3, 6), switches=("norm_before_fc",)),
    "eagle3.1": replace(_EAGLE3, taps=(1, 3, 4, 7), draft_vocabulary=0, switches=("fc_norm", "norm_output")),
    "dflash": _DFLASH,
    "dflash-sliding": replace(_DFLASH, layers=3, window=24, block_size=16),
    "dflash-speculators": replace(_DFLASH, speculators=True, taps=(1, 5), draft_vocabulary=200, own_embeddings=True),
    "dspark": _DSPARK,
    "dspark-speculators": replace(_DSPARK, speculators=True, draft_vocabulary=200),
    "dflash2": replace(_DFLASH, selector_rank=32),
}
CONV_TAPS = 2
CONV_GROUP = 16
SELECTOR_CANDIDATES = 16


def _layer_config(drafter, target):
    config = {
        "model_type": "llama",
        "vocab_size": target.vocabulary,
        "hidden_size": target.hidden_size,
        "intermediate_size": drafter.intermediate_size,
        "num_hidden_layers": drafter.layers,
        "num_attention_heads": drafter.heads,
        "num_key_value_heads": drafter.kv_heads,
        "hidden_act": "silu",
        "max_position_embeddings": target.positions,
        "rms_norm_eps": drafter.epsilon,
        "tie_word_embeddings": False,
    }
    if drafter.speculators or drafter.markov_rank or drafter.selector_rank:  # As transformers 5 writes it.
        config["rope_parameters"] = {"rope_type": "default", "rope_theta": drafter.rope_theta}
    else:
        config |= {"rope_theta": drafter.rope_theta, "rope_scaling": None}
    if drafter.speculators or drafter.method in ("dflash", "dspark"):
        config |= {"head_dim": drafter.head_dim, "attention_bias": False}
    if drafter.method in ("dflash", "dspark"):
        early = "sliding_attention" if drafter.window else "full_attention"
        config |= {
            "model_type": "qwen3",
            "layer_types": [early] * (drafter.layers - 1) + ["full_attention"],
            "use_sliding_window": bool(drafter.window),
            "sliding_window": drafter.window or None,
            "max_window_layers": drafter.layers,
        }
    return config


def _markov_fields(drafter):
    confidence = {"enable_confidence_head": True, "confidence_head_with_markov": True}
    return {"markov_rank": drafter.markov_rank, "markov_head_type": "vanilla", **confidence}


def _speculators_config(drafter, target):
    name = {"eagle3": "Eagle3", "dflash": "DFlash", "dspark": "DSpark"}[drafter.method]
    greedy = {"speculative_tokens": drafter.drafts, "verifier_accept_k": 1, "accept_tolerance": 0.0}
    config = {
        "architectures": [f"{name}DraftModel"],
        "speculators_model_type": drafter.method,
        "speculators_version": "0.9.0",
        "speculators_config": {
            "algorithm": drafter.method,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", **greedy}],
            "verifier": {"architectures": ["LlamaForCausalLM"], "name_or_path": "someone/target"},
        },
        "transformer_layer_config": _layer_config(drafter, target),
        "draft_vocab_size": drafter.draft_vocabulary or target.vocabulary,
        "target_hidden_size": None,
        "dtype": target.dtype,
    }
    if drafter.method == "eagle3":
        switches = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
        config |= {switch: switch in drafter.switches for switch in switches}
        return config | {"eagle_aux_hidden_state_layer_ids": list(drafter.taps) or None}
    config |= {
        "aux_hidden_state_layer_ids": list(drafter.taps),
        "block_size": drafter.block_size,
        "mask_token_id": drafter.mask_token,
        "sample_from_anchor": drafter.method == "dspark",
        "sliding_window_non_causal": False,
    }
    return config | (_markov_fields(drafter) if drafter.method == "dspark" else {})


def drafter_config(drafter, target=TARGET):
    if drafter.speculators:
        return _speculators_config(drafter, target)
    config = _layer_config(drafter, target) | {"architectures": ["LlamaForCausalLM"], "torch_dtype": target.dtype}
    if drafter.method == "eagle":
        return config | ({} if "bias" in drafter.switches else {"bias": False})
    if drafter.method == "eagle3":
        return config | {"draft_vocab_size": drafter.draft_vocabulary or target.vocabulary}

    config["num_target_layers"] = target.layers
    block = {"block_size": drafter.block_size}
    # These name the layers whose outputs are read.
    inputs = {"mask_token_id": drafter.mask_token, "target_layer_ids": [tap - 1 for tap in drafter.taps]}
    if drafter.method == "dspark":
        return (
            config
            | {"architectures": ["Qwen3DSparkModel"], "num_anchors": 512}
            | block
            | inputs
            | _markov_fields(drafter)
        )
    if not drafter.selector_rank:
        return config | {"architectures": ["DFlashDraftModel"], "dflash_config": inputs} | block
    convolution = {"conv_kernel_size": CONV_TAPS, "conv_group_size": CONV_GROUP}
    selector = {"selector_rank": drafter.selector_rank, "selector_top_k": SELECTOR_CANDIDATES}
    return config | {"architectures": ["DFlash2DraftModel"], "dflash_config": block | inputs | convolution | selector}


class _Weights:
    def __init__(self, drafter, target):
        self.drafter, self.target, self.width = drafter, target, target.hidden_size
        self.generator = torch.Generator(torch.empty(0).device).manual_seed(drafter.seed)
        self.tensors = {}

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def matrix(self, name, outputs, inputs, gain=1.0):
        self.tensors[f"{name}.weight"] = self.normal(outputs, inputs) * gain / math.sqrt(inputs)

    def norm(self, name, size=None, scale=1.0):
        self.tensors[f"{name}.weight"] = scale * (1 + 0.3 * self.normal(size or self.width))

    def layer(self, name, inputs, scale=1.0):
        """`scale` is the size of the residual, where attention has no norm before it."""
        drafter = self.drafter
        queries, keys = drafter.heads * drafter.head_dim, drafter.kv_heads * drafter.head_dim
        self.matrix(f"{name}.self_attn.q_proj", queries, inputs, math.sqrt(SCORE_SPREAD) / scale)
        self.matrix(f"{name}.self_attn.k_proj", keys, inputs, math.sqrt(SCORE_SPREAD) / scale)
        self.matrix(f"{name}.self_attn.v_proj", keys, inputs)
        self.matrix(f"{name}.self_attn.o_proj", self.width, queries)
        self.norm(f"{name}.post_attention_layernorm")
        self.matrix(f"{name}.mlp.gate_proj", drafter.intermediate_size, self.width)
        self.matrix(f"{name}.mlp.up_proj", drafter.intermediate_size, self.width)
        self.matrix(f"{name}.mlp.down_proj", self.width, drafter.intermediate_size, 0.7 * scale)

    def head(self, own):
        if not own:  # The target's head leaves the scaling to the norm.
            self.norm("norm", scale=LOGIT_SPREAD / math.sqrt(self.width))
            return
        vocabulary, size = self.target.vocabulary, self.drafter.draft_vocabulary
        self.norm("norm")
        self.matrix("lm_head", size or vocabulary, self.width, LOGIT_SPREAD)
        if size:
            tokens = torch.randperm(vocabulary, generator=self.generator)[:size].sort().values
            self.tensors["d2t"] = tokens - torch.arange(size)
            self.tensors["t2d"] = torch.isin(torch.arange(vocabulary), tokens)


def _add_eagle(weights):
    # Its residual goes to the target's head with no norm, so it must be as small as the target's last state.
    width = weights.width
    scale = 0.7 * LOGIT_SPREAD / math.sqrt(width)
    weights.matrix("fc", width, 2 * width, 0.7)
    weights.tensors["fc.weight"][:, :width] *= scale / 0.7
    if "bias" in weights.drafter.switches:
        weights.tensors["fc.bias"] = 0.4 * scale * weights.normal(width)
    weights.layer("layers.0", width, scale)


def _add_eagle3(weights):
    drafter, width = weights.drafter, weights.width
    streams = len(drafter.taps) or 3
    layer = "layers.0" if drafter.speculators else "midlayer"
    weights.matrix("fc", width, streams * width, 0.7)
    if "norm_before_fc" in drafter.switches:
        weights.norm("input_norm", streams * width)
    if "fc_norm" in drafter.switches:
        for stream in range(streams):
            weights.norm(f"fc_norm.{stream}")
    weights.norm(f"{layer}.input_layernorm")
    weights.norm(f"{layer}.hidden_norm")
    weights.layer(layer, 2 * width)
    weights.head(own=True)


def _add_block_drafter(weights):
    drafter, width, vocabulary = weights.drafter, weights.width, weights.target.vocabulary
    own_head = drafter.speculators or drafter.method == "dspark"
    weights.matrix("fc", width, len(drafter.taps) * width)
    weights.norm("hidden_norm")
    for layer in (f"layers.{index}" for index in range(drafter.layers)):
        weights.norm(f"{layer}.input_layernorm")
        weights.layer(layer, width)
        for name in ("q_norm", "k_norm"):
            weights.norm(f"{layer}.self_attn.{name}", drafter.head_dim, math.sqrt(SCORE_SPREAD))
        for name in ("attention_conv", "mlp_conv") if drafter.selector_rank else ():
            kernel = 0.3 * weights.normal(2, CONV_TAPS, width)
            kernel[:, 0] += 0.8
            weights.tensors[f"{layer}.{name}.base_kernel"] = kernel
            weights.matrix(f"{layer}.{name}.kernel_projection", 2 * CONV_TAPS * width // CONV_GROUP, width, 0.3)
    weights.head(own_head)
    if rank := drafter.markov_rank:
        weights.tensors["markov_head.markov_w1.weight"] = weights.normal(vocabulary, rank)
        weights.matrix("markov_head.markov_w2", drafter.draft_vocabulary or vocabulary, rank, LOGIT_SPREAD / 2)
        weights.matrix("confidence_head.proj", 1, width + rank)
        weights.tensors["confidence_head.proj.bias"] = weights.normal(1)
    if rank := drafter.selector_rank:
        for name in ("predecessor_codebook", "successor_codebook"):
            weights.tensors[f"candidate_selector.{name}"] = weights.normal(vocabulary, rank)
        weights.matrix("candidate_selector.hidden_projection", rank, width, math.sqrt(width / rank) / 2)


def drafter_tensors(drafter, target=TARGET, device="cpu"):
    with torch.device(device):
        weights = _Weights(drafter, target)
        {"eagle": _add_eagle, "eagle3": _add_eagle3}.get(drafter.method, _add_block_drafter)(weights)
        if drafter.own_embeddings:  # Published ones copy the target's. Others show which are read.
            weights.tensors["embed_tokens.weight"] = weights.normal(target.vocabulary, target.hidden_size)
    dtype = getattr(torch, target.dtype)
    return {name: (t.to(dtype) if t.is_floating_point() else t).cpu() for name, t in weights.tensors.items()}


def write_drafter(folder, drafter, target=TARGET, device="cpu"):
    """Writes the config and the weights, which are all that a drafter has. Returns the folder."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(drafter_config(drafter, target), indent=2))
    pickled = drafter.method in ("eagle", "eagle3") and not drafter.speculators
    write_tensors(folder, drafter_tensors(drafter, target, device), shards=1, pickled=pickled)
    return folder
