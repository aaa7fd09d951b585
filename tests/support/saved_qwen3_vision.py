"""Qwen3-VL and Qwen3.5 with their tower, as transformers builds them, in the layouts that Qwen publishes."""

import json
import math
from dataclasses import dataclass

import torch
import transformers

from support.checkpoint_tokenizers import write_byte_level
from support.checkpoints import write_tensors
from support.expert_checkpoints import routed_model
from support.saved_models import sharp_model
from support.saved_vision_models import IMAGE_ID, QWEN_TOKENS, take_decoder
from support.vision_checkpoints import add_special_tokens

PROCESSOR = {
    "size": {"longest_edge": 16777216, "shortest_edge": 4096},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5, 0.5, 0.5],
    "image_std": [0.5, 0.5, 0.5],
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
_HYBRID = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 256,
    "num_attention_heads": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
# Each family's decoder, as a model of text alone.
_DECODERS = {
    "qwen3_vl": ("qwen3", {"num_hidden_layers": 3}),
    "qwen3_vl_moe": ("qwen3_moe", {"num_hidden_layers": 3, "norm_topk_prob": True, **_EXPERTS}),
    "qwen3_5": ("qwen3_5_text", _HYBRID),
    "qwen3_5_moe": ("qwen3_5_moe_text", {**_HYBRID, **_EXPERTS, "shared_expert_intermediate_size": 64}),
}


@dataclass(frozen=True)
class Qwen3Recipe:
    model_type: str
    dtype: torch.dtype = torch.float16
    heads: int = 4
    head_dim: int = 72
    tied: bool = False

    @property
    def is_hybrid(self):
        return self.model_type.startswith("qwen3_5")

    @property
    def has_experts(self):
        return self.model_type.endswith("moe")

    def tower_fields(self):
        """With two ranks or four, DeepStack's levels come from rank 0 and from others. The table is 7 x 7."""
        sizes = {"hidden_size": self.heads * self.head_dim, "intermediate_size": 204, "out_hidden_size": 320}
        levels = {} if self.is_hybrid else {"deepstack_visual_indexes": [0, 2, 3]}
        return {"depth": 4, "num_heads": self.heads, "num_position_embeddings": 49, **sizes, **levels}

    def rope(self):
        """Every axis turns fast enough to show, and width's section ends early."""
        own = {"mrope_section": [22, 8, 2], "partial_rotary_factor": 0.25} if self.is_hybrid else {}
        return {
            "rope_type": "default",
            "rope_theta": 300.0,
            "mrope_section": [20, 9, 3],
            "mrope_interleaved": True,
        } | own


def _decoder(recipe):
    model_type, fields = _DECODERS[recipe.model_type]
    build = routed_model if recipe.has_experts else sharp_model
    decoder = build(model_type, recipe.dtype, tie_word_embeddings=recipe.tied, **fields)
    for name, values in decoder.named_parameters() if recipe.is_hybrid else ():
        if "norm" in name and "linear_attn" not in name:
            values.copy_((values - 1).to(recipe.dtype))
    return decoder


def _settle_routing(model):
    """As `routed_model` does for text: the routers' own channels are evenly spaced, and hardly change."""
    layers, tower = model.model.language_model.layers, model.model.visual
    count = _EXPERTS["num_experts"]
    own = slice(count * len(layers))
    for name, values in layers.named_parameters():
        if name.endswith("out_proj.weight"):
            values[own] = 0
    for merger in (tower.merger, *getattr(tower, "deepstack_merger_list", ())):
        merger.linear_fc2.weight[own] = merger.linear_fc2.bias[own] = 0
    tower.merger.linear_fc2.bias[own] = model.model.language_model.embed_tokens.weight[1, own]


def qwen3_model(recipe):
    """In f32."""
    decoder = _decoder(recipe)
    kept = ["vocab_size", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim", "rms_norm_eps"]
    kept += ["max_position_embeddings", *["intermediate_size"] * (recipe.model_type != "qwen3_5_moe")]
    text = {name: getattr(decoder.config, name) for name in kept} | _DECODERS[recipe.model_type][1]
    text.pop("norm_topk_prob", None)
    config = transformers.AutoConfig.for_model(
        recipe.model_type,
        text_config=text | {"rope_parameters": recipe.rope(), "eos_token_id": 2},
        vision_config=recipe.tower_fields(),
        image_token_id=IMAGE_ID,
        tie_word_embeddings=recipe.tied,
    )
    model = take_decoder(transformers.AutoModelForImageTextToText.from_config(config), decoder)
    generator = torch.Generator().manual_seed(1)
    for name, values in model.model.visual.named_parameters():
        normal = torch.randn(values.shape, generator=generator)
        if values.dim() == 1:
            normal = 0.3 * normal + name.endswith("weight")
        elif "pos_embed" not in name:
            normal *= (1.5 if "qkv" in name else 1) / math.sqrt(values[0].numel())
        values.copy_(normal.to(recipe.dtype))
    if recipe.has_experts:
        _settle_routing(model)
    return model


def write_qwen3(folder, recipe, model):
    write_byte_level(folder)
    add_special_tokens(folder, QWEN_TOKENS)
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    model.config.save_pretrained(folder)
    tensors = {name: values.to(recipe.dtype) for name, values in model.named_parameters()}
    if recipe.model_type == "qwen3_vl_moe":
        tensors |= {name: values.mT.contiguous() for name, values in tensors.items() if ".experts." in name}
    write_tensors(folder, tensors, 1)
    return folder
