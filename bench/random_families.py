"""Full-size random checkpoints of gpt-oss, Gemma 4's text and GLM-4.7-Flash, for random_awq.py."""

import functools
import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from random_files import DEVICE, write_repeated, write_tokenizer

Tensors = dict[str, torch.Tensor]
# Sublayers that add little leave each token's embedding the most of its state, so routers spread the load.
OUTPUT_GAIN = 0.15
WINDOWED, FULL = "sliding_attention", "full_attention"
CHANNEL_FP8 = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "ignore": ["lm_head", "re:.*router.*"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "format": "float-quantized",
            "weights": {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True},
            "input_activations": {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True},
        }
    },
}


def normal(*shape: int, spread: float) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16).mul_(spread).cpu()


def filled(width: int, value: float, *names: str) -> Tensors:
    return {name: torch.full((width,), value, dtype=torch.bfloat16) for name in names}


def write_model(
    folder: Path, config: dict[str, Any], outer: Tensors, layers: dict[str, Tensors], key: str = "layer_types"
) -> None:
    """`layers` has a layer's tensors for each kind in the config's list `key`."""
    folder.mkdir(parents=True, exist_ok=True)
    save_file(outer, folder / "model-outer.safetensors", {"format": "pt"})
    index = dict.fromkeys(outer, "model-outer.safetensors")
    for kind, tensors in layers.items():
        names = [f"model.layers.{layer}" for layer, own in enumerate(config[key]) if kind in (own, "all")]
        index |= write_repeated(folder, tensors, names, kind)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))
    common = {"num_hidden_layers": len(config[key]), "dtype": "bfloat16", "eos_token_id": 2}
    (folder / "config.json").write_text(json.dumps(config | common, indent=1))
    write_tokenizer(folder, config["vocab_size"])


def write_gpt_oss(usual_layers: int, experts: int, folder: Path, layers: int | None) -> None:
    hidden, vocabulary = 2880, 201088
    torch.manual_seed(0)

    def linear(name: str, rows: int, columns: int, gain: float = 1.0) -> Tensors:
        weight = normal(rows, columns, spread=gain * columns**-0.5)
        return {f"{name}.weight": weight, f"{name}.bias": normal(rows, spread=0.01)}

    def packed(name: str, rows: int, exponent: int) -> Tensors:
        shape = (experts, rows, hidden // 32)
        draw = functools.partial(torch.randint, dtype=torch.uint8, device=DEVICE)
        return {
            f"{name}_blocks": draw(256, (*shape, 16)).cpu(),
            f"{name}_scales": draw(126 + exponent, 128 + exponent, shape).cpu(),
            f"{name}_bias": normal(experts, rows, spread=0.01),
        }

    layer = filled(hidden, 1, "input_layernorm.weight", "post_attention_layernorm.weight")
    for part, rows in {"q": 4096, "k": 512, "v": 512}.items():
        layer |= linear(f"self_attn.{part}_proj", rows, hidden)
    layer |= linear("self_attn.o_proj", hidden, 4096, OUTPUT_GAIN) | filled(64, 1, "self_attn.sinks")
    layer |= linear("mlp.router", experts, hidden)
    layer |= packed("mlp.experts.gate_up_proj", 2 * hidden, -7) | packed("mlp.experts.down_proj", hidden, -10)
    outer = filled(hidden, 1, "model.norm.weight") | {
        "model.embed_tokens.weight": normal(vocabulary, hidden, spread=1),
        "lm_head.weight": normal(vocabulary, hidden, spread=3 * hidden**-0.5),
    }
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    config: dict[str, Any] = {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "layer_types": [FULL if index % 2 else WINDOWED for index in range(layers or usual_layers)],
        "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
        | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
        "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": kept},
    }
    config |= {"vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": hidden, "rms_norm_eps": 1e-5}
    config |= {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "attention_bias": True}
    config |= {"num_local_experts": experts, "num_experts_per_tok": 4, "experts_per_token": 4, "swiglu_limit": 7.0}
    config |= {"sliding_window": 128, "rope_theta": 150000, "max_position_embeddings": 131072, "hidden_act": "silu"}
    write_model(folder, config | {"tie_word_embeddings": False}, outer, {"all": layer})


def fp8_linear(name: str, rows: int, columns: int) -> Tensors:
    values = torch.randn(rows, columns, device=DEVICE).mul_(100).clamp_(-448, 448).to(torch.float8_e4m3fn)
    scales = (0.5 + torch.rand(rows, 1)) / 100 * columns**-0.5
    return {f"{name}.weight": values.cpu(), f"{name}.weight_scale": scales.bfloat16()}


def fp8_mlp(name: str, hidden: int, width: int) -> Tensors:
    tensors = fp8_linear(f"{name}.gate_proj", width, hidden) | fp8_linear(f"{name}.up_proj", width, hidden)
    return tensors | fp8_linear(f"{name}.down_proj", hidden, width)


def write_gemma4(sizes: tuple[int, ...], folder: Path, layers: int | None) -> None:
    usual_layers, hidden, heads, kv_heads, full_kv_heads, mlp_width, experts = sizes
    vocabulary, count = 262144, layers or usual_layers
    torch.manual_seed(0)

    def attention(head_dim: int, kv_rows: int, parts: str) -> Tensors:
        tensors = filled(head_dim, head_dim**-0.25, "self_attn.q_norm.weight", "self_attn.k_norm.weight")
        for part in parts:
            tensors |= fp8_linear(f"self_attn.{part}_proj", heads * head_dim if part == "q" else kv_rows, hidden)
        return tensors | fp8_linear("self_attn.o_proj", hidden, heads * head_dim)

    layer = filled(hidden, 1, "input_layernorm.weight", "pre_feedforward_layernorm.weight")
    layer |= filled(hidden, OUTPUT_GAIN, "post_attention_layernorm.weight", "post_feedforward_layernorm.weight")
    layer |= filled(1, 1, "layer_scalar") | fp8_mlp("mlp", hidden, mlp_width)
    config: dict[str, Any] = {
        "architectures": ["Gemma4ForCausalLM"],
        "model_type": "gemma4_text",
        "layer_types": [FULL if index % 6 == 5 or index == count - 1 else WINDOWED for index in range(count)],
        "quantization_config": CHANNEL_FP8,
    }
    if experts:
        norms = ("pre_feedforward_layernorm_2", "post_feedforward_layernorm_1", "post_feedforward_layernorm_2")
        layer |= filled(hidden, 1, "router.scale", *(f"{norm}.weight" for norm in norms))
        layer |= filled(experts, 1, "router.per_expert_scale") | {
            "router.proj.weight": normal(experts, hidden, spread=1)
        }
        for expert in range(experts):
            layer |= fp8_mlp(f"experts.{expert}", hidden, 704)
        config |= {"enable_moe_block": True, "num_experts": experts, "top_k_experts": 8, "moe_intermediate_size": 704}
    config |= {"vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": mlp_width, "sliding_window": 1024}
    config |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 256, "global_head_dim": 512}
    config |= {"num_global_key_value_heads": full_kv_heads, "attention_k_eq_v": True, "hidden_size_per_layer_input": 0}
    config |= {"final_logit_softcapping": 30.0, "max_position_embeddings": 262144}
    # Random signs keep the tied head from always predicting its own input.
    outer = {
        "model.embed_tokens.weight": normal(vocabulary, hidden, spread=hidden**-0.5),
        "model.norm.weight": 3 * normal(hidden, spread=1).sign(),
    }
    kinds = {WINDOWED: attention(256, 256 * kv_heads, "qkv"), FULL: attention(512, 512 * full_kv_heads, "qk")}
    write_model(folder, config, outer, {"all": layer} | kinds)


def write_glm_flash(folder: Path, layers: int | None) -> None:
    hidden, vocabulary, heads, experts, count = 2048, 154880, 20, 64, layers or 47
    torch.manual_seed(0)
    layer = filled(hidden, 1, "input_layernorm.weight", "post_attention_layernorm.weight")
    layer |= filled(768, 1, "self_attn.q_a_layernorm.weight") | filled(512, 1, "self_attn.kv_a_layernorm.weight")
    sizes = {"q_a_proj": (768, hidden), "q_b_proj": (heads * 256, 768), "kv_a_proj_with_mqa": (576, hidden)}
    for part, size in (sizes | {"kv_b_proj": (heads * 448, 512), "o_proj": (hidden, heads * 256)}).items():
        layer |= fp8_linear(f"self_attn.{part}", *size)
    sparse = {"mlp.gate.weight": normal(experts, hidden, spread=hidden**-0.5)}
    sparse["mlp.gate.e_score_correction_bias"] = torch.zeros(experts)
    for name in ["shared_experts", *(f"experts.{expert}" for expert in range(experts))]:
        sparse |= fp8_mlp(f"mlp.{name}", hidden, 1536)
    kinds = {"all": layer, "dense": fp8_mlp("mlp", hidden, 10240), "sparse": sparse}
    for tensors in kinds.values():
        for name, values in tensors.items():
            if name.endswith(("o_proj.weight_scale", "down_proj.weight_scale")):
                values.mul_(OUTPUT_GAIN)
    outer = filled(hidden, 1, "model.norm.weight") | {
        "model.embed_tokens.weight": normal(vocabulary, hidden, spread=1),
        "lm_head.weight": normal(vocabulary, hidden, spread=3 * hidden**-0.5),
    }
    # Its other sizes are the family's defaults.
    config: dict[str, Any] = {
        "architectures": ["Glm4MoeLiteForCausalLM"],
        "model_type": "glm4_moe_lite",
        "mlp_layer_types": ["dense"] + ["sparse"] * (count - 1),
        "quantization_config": CHANNEL_FP8 | {"ignore": ["lm_head", "re:.*mlp.gate$"]},
    }
    write_model(folder, config | {"vocab_size": vocabulary, "rope_theta": 1e6}, outer, kinds, "mlp_layer_types")


# Each shape's one format, and its writer.
SHAPES = {
    "gpt-oss-20b": ("mxfp4", functools.partial(write_gpt_oss, 24, 32)),
    "gpt-oss-120b": ("mxfp4", functools.partial(write_gpt_oss, 36, 128)),
    "gemma-4-31b": ("fp8", functools.partial(write_gemma4, (60, 5376, 32, 16, 4, 21504, 0))),
    "gemma-4-26b-a4b": ("fp8", functools.partial(write_gemma4, (30, 2816, 16, 8, 2, 2112, 128))),
    "glm-4.7-flash": ("fp8", write_glm_flash),
}
