"""Random checkpoints in the published layouts of XComposer and InternVL2.

`write_vision_checkpoint(folder, VisionRecipe("4khd"))` writes a folder that `pipeline` opens.
"""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import torch

from support.checkpoints import Recipe, checkpoint_tensors, write_tensors, write_text_files
from support.text_folders import edit_json
from tailrace import Tokenizer

PATCH = 14
CLIP = "vit.vision_tower.vision_model."
XCOMPOSER_TILES = {"vl": 490, "4khd": 336, "2.5": 560}
INTERNVL_TOKENS = ["<img>", "</img>", "<IMG_CONTEXT>", "<quad>", "</quad>", "<ref>", "</ref>", "<box>", "</box>"]


@dataclass(frozen=True)
class VisionRecipe:
    kind: str = "300m"  # XComposer's vl, 4khd or 2.5, or InternVL2's tower: 300m or 6b.
    decoder: Recipe = Recipe("internlm2")  # noqa: RUF009 - It is frozen.
    hidden_size: int = 128
    intermediate_size: int = 192
    layers: int = 2
    internvl_tile: int = 112
    select_layer: int = -1
    ps_version: str = "v2"
    rank: int = 32  # Of Partial LoRA.
    extra_loras: bool = True  # 2.5's sets for its other modes.
    says_awq: bool = True  # Whether a quantised one's config has quantization_config.

    @property
    def is_xcomposer(self):
        return self.kind in XCOMPOSER_TILES

    @property
    def tile(self):
        return XCOMPOSER_TILES.get(self.kind, self.internvl_tile)

    @property
    def heads(self):
        return self.hidden_size // (128 if self.kind == "6b" else 64)


class _Tensors(dict):
    """Random ones, in which every norm, bias and scale matters."""

    def __init__(self, recipe, device):
        super().__init__()
        self._generator = torch.Generator(device).manual_seed(recipe.decoder.seed + 1)
        self._dtype = getattr(torch, recipe.decoder.dtype)

    def add(self, name, *shape, spread=1.0, mean=0.0):
        values = torch.randn(shape, generator=self._generator, device=self._generator.device)
        self[name] = values.mul_(spread).add_(mean).to(self._dtype).cpu()

    def linear(self, name, outputs, *inputs, bias=True, gain=1.0):
        self.add(f"{name}.weight", outputs, *inputs, spread=gain / math.sqrt(math.prod(inputs)))
        if bias:
            self.add(f"{name}.bias", outputs, spread=0.3)

    def norm(self, name, hidden_size, bias=True):
        self.add(f"{name}.weight", hidden_size, spread=0.3, mean=1)
        if bias:
            self.add(f"{name}.bias", hidden_size, spread=0.3)

    def mlp(self, block, recipe):
        self.linear(block + "mlp.fc1", recipe.intermediate_size, recipe.hidden_size)
        self.linear(block + "mlp.fc2", recipe.hidden_size, recipe.intermediate_size)


def internlm2_linears(decoder):
    """Each one's name, outputs and inputs."""
    queries, keys = decoder.heads * decoder.head_dim, decoder.kv_heads * decoder.head_dim
    sizes = {
        "attention.wqkv": (queries + 2 * keys, decoder.hidden_size),
        "attention.wo": (decoder.hidden_size, queries),
    }
    sizes |= {f"feed_forward.w{number}": (decoder.intermediate_size, decoder.hidden_size) for number in (1, 3)}
    sizes["feed_forward.w2"] = (decoder.hidden_size, decoder.intermediate_size)
    return [(f"model.layers.{layer}.{name}", *sizes[name]) for layer in range(decoder.layers) for name in sizes]


def _add_xcomposer(tensors, recipe):
    hidden_size, tokens = recipe.hidden_size, (recipe.tile // PATCH) ** 2 + 1
    tensors.add(CLIP + "embeddings.class_embedding", hidden_size)
    tensors.linear(CLIP + "embeddings.patch_embedding", hidden_size, 3, PATCH, PATCH, bias=False)
    tensors.add(CLIP + "embeddings.position_embedding.weight", tokens, hidden_size, spread=0.7)
    tensors[CLIP + "embeddings.position_ids"] = torch.arange(tokens)[None]
    tensors.norm(CLIP + "pre_layrnorm", hidden_size)
    for layer in range(recipe.layers):
        block = f"{CLIP}encoder.layers.{layer}."
        for name in ("q", "k", "v", "out"):
            tensors.linear(
                f"{block}self_attn.{name}_proj", hidden_size, hidden_size, gain=1.3 if name in ("q", "k") else 1
            )
        tensors.norm(block + "layer_norm1", hidden_size)
        tensors.norm(block + "layer_norm2", hidden_size)
        tensors.mlp(block, recipe)
    tensors.norm(CLIP + "post_layernorm", hidden_size)
    features = hidden_size if recipe.kind == "vl" else 4 * hidden_size
    tensors.linear("vision_proj.0", recipe.decoder.hidden_size, features)
    tensors.linear("vision_proj.2", recipe.decoder.hidden_size, recipe.decoder.hidden_size)
    if recipe.kind != "vl":
        tensors.add("plora_glb_GN", 1, 1, features)
        tensors.add("plora_sub_GN", 1, 1, 1, features)

    for name, outputs, inputs in internlm2_linears(recipe.decoder):
        rank = 8 if recipe.kind == "4khd" and name.endswith("wqkv") else recipe.rank
        tensors.linear(f"{name}.Plora_A", rank, inputs, bias=False)
        tensors.linear(f"{name}.Plora_B", outputs, rank, bias=False, gain=0.25)
        if recipe.kind == "2.5" and recipe.extra_loras:
            # Whatever they reached would become NaN too.
            for mode, rank in (("sft", recipe.rank), ("dpo", recipe.rank), ("web", 2 * recipe.rank)):
                for part, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                    tensors[f"{name}.lora_{mode}_{part}.weight"] = torch.full(shape, math.nan, dtype=torch.float16)


def _add_internvl(tensors, recipe):
    hidden_size, small = recipe.hidden_size, recipe.kind == "300m"
    tensors.add("vision_model.embeddings.class_embedding", 1, 1, hidden_size)
    tensors.add(
        "vision_model.embeddings.position_embedding", 1, (recipe.tile // PATCH) ** 2 + 1, hidden_size, spread=0.7
    )
    tensors.linear("vision_model.embeddings.patch_embedding", hidden_size, 3, PATCH, PATCH)
    for layer in range(recipe.layers):
        block = f"vision_model.encoder.layers.{layer}."
        tensors.linear(block + "attn.qkv", 3 * hidden_size, hidden_size, bias=small, gain=1.3)
        tensors.linear(block + "attn.proj", hidden_size, hidden_size)
        for name in ("norm1", "norm2") if small else ("norm1", "norm2", "attn.q_norm", "attn.k_norm"):
            tensors.norm(block + name, hidden_size, bias=small)
        for name in ("ls1", "ls2"):
            tensors.add(block + name, hidden_size, spread=0.3, mean=0.6)
        tensors.mlp(block, recipe)
    tensors.norm("mlp1.0", 4 * hidden_size)
    tensors.linear("mlp1.1", recipe.decoder.hidden_size, 4 * hidden_size)
    tensors.linear("mlp1.3", recipe.decoder.hidden_size, recipe.decoder.hidden_size)


def image_tensors(recipe, device="cpu"):
    """All but the decoder's own. `device` only draws the numbers."""
    tensors = _Tensors(recipe, device)
    (_add_xcomposer if recipe.is_xcomposer else _add_internvl)(tensors, recipe)
    return dict(tensors)


def _xcomposer_config(recipe, decoder):
    """LMDeploy 0.5 took any `max_length` of 16384 for 4KHD's."""
    own = recipe.kind != "4khd" or recipe.decoder.group_size
    config = decoder | {
        "architectures": ["InternLMXComposer2ForCausalLM" if own else "InternLM2ForCausalLM"],
        "auto_map": {"AutoModelForCausalLM": "modeling_internlm_xcomposer2.InternLMXComposer2ForCausalLM"},
        "max_length": 16384,
    }
    if recipe.kind == "vl":
        config |= {"model_type": "internlmxcomposer2", "img_size": 490, "max_length": 4096}
    return config


def _internvl_config(recipe, decoder):
    small = recipe.kind == "300m"
    return {
        "architectures": ["InternVLChatModel"],
        "model_type": "internvl_chat",
        "torch_dtype": recipe.decoder.dtype,
        "template": "Hermes-2" if recipe.decoder.family == "qwen2" else "internlm2-chat",
        "force_image_size": recipe.tile,
        "downsample_ratio": 0.5,
        "ps_version": recipe.ps_version,
        "select_layer": recipe.select_layer,
        "dynamic_image_size": True,
        "use_thumbnail": True,
        "min_dynamic_patch": 1,
        "max_dynamic_patch": 12,
        "llm_config": decoder,
        "vision_config": {
            "model_type": "intern_vit_6b",
            "hidden_size": recipe.hidden_size,
            "intermediate_size": recipe.intermediate_size,
            "num_hidden_layers": recipe.layers,
            "num_attention_heads": recipe.heads,
            "norm_type": "layer_norm" if small else "rms_norm",
            "qkv_bias": small,
            "qk_normalization": not small,
            "image_size": recipe.tile,
            "patch_size": PATCH,
            "layer_norm_eps": 1e-6,
            "hidden_act": "gelu",
        },
    }


def add_special_tokens(folder, texts):
    path, first = folder / "tokenizer_config.json", Tokenizer(folder).vocab_size
    added = {str(token): {"content": text, "special": True} for token, text in enumerate(texts, first)}
    edit_json(path, added_tokens_decoder=json.loads(path.read_text())["added_tokens_decoder"] | added)


def write_vision_text_files(folder, recipe):
    """The config and the tokenizer."""
    decoder = write_text_files(folder, recipe.decoder)
    if not recipe.says_awq:
        del decoder["quantization_config"]
    if recipe.is_xcomposer:
        config = _xcomposer_config(recipe, decoder)
        # Its tokenizer knows the chat's markers only as unused pieces, and has no template.
        edit_json(folder / "tokenizer_config.json", added_tokens_decoder={}, chat_template=None)
    else:
        config = _internvl_config(recipe, decoder)
        add_special_tokens(folder, INTERNVL_TOKENS)
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def write_vision_checkpoint(folder, recipe, device="cpu"):
    folder = Path(folder)
    write_vision_text_files(folder, recipe)
    prefix = "" if recipe.is_xcomposer else "language_model."
    tensors = {prefix + name: tensor for name, tensor in checkpoint_tensors(recipe.decoder, device).items()}
    pickled = recipe.is_xcomposer or recipe.decoder.group_size > 0
    write_tensors(folder, tensors | image_tensors(recipe, device), recipe.decoder.shards, pickled)
    return folder
