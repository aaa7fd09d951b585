"""Qwen-VL and InternVL as transformers itself builds and saves them, small and with random weights."""

import copy
import json
import math
from dataclasses import dataclass

import numpy as np
import torch
import transformers
from safetensors.torch import load_file

from support.checkpoint_tokenizers import write_byte_level
from support.checkpoints import Recipe, checkpoint_tensors, reference_model, write_tensors, write_text_files
from support.images import encode, image_part, user
from support.matching import DECODE_STEPS, Run
from support.requests import make_request
from support.text_folders import edit_json
from support.vision_checkpoints import INTERNVL_TOKENS, add_special_tokens, image_tensors, write_vision_text_files
from support.vision_references import IMAGENET_COLOURS, InternVlTower
from tailrace import GenerationConfig, _core

# The id that holds an image's rows in our prompts, and so in the references'.
IMAGE_ID = 0
QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]


@dataclass(frozen=True)
class QwenRecipe:
    model_type: str = "qwen2_5_vl"
    decoder: Recipe = Recipe("qwen2", rope_theta=300.0)  # noqa: RUF009 - It is frozen. Every axis turns fast enough.
    heads: int = 2
    head_dim: int = 80
    published: bool = True  # The flat config and the names of Qwen's own files, rather than transformers 5's.

    def tower_fields(self):
        hidden_size = self.heads * self.head_dim
        common = {"depth": 3, "num_heads": self.heads}
        if self.model_type == "qwen2_vl":
            return common | {"embed_dim": hidden_size, "mlp_ratio": 2, "hidden_size": self.decoder.hidden_size}
        sizes = {"hidden_size": hidden_size, "intermediate_size": 204, "out_hidden_size": self.decoder.hidden_size}
        return common | sizes | {"fullatt_block_indexes": [1]}


def take_decoder(model, decoder):
    model.model.language_model.load_state_dict(decoder.model.state_dict())
    model.lm_head.load_state_dict(decoder.lm_head.state_dict())
    return model.eval().requires_grad_(False)


def _rope(decoder):
    pairs = decoder.head_dim // 2
    return {"mrope_section": [pairs // 4, 5 * pairs // 16, 7 * pairs // 16]}


def qwen_model(recipe, **tower_fields):
    """In f32."""
    decoder = reference_model(recipe.decoder)
    shared = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
    shared += ["num_key_value_heads", "rms_norm_eps", "max_position_embeddings"]
    text = {name: getattr(decoder.config, name) for name in shared} | {"bos_token_id": None, "eos_token_id": 2}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": recipe.decoder.rope_theta} | _rope(recipe.decoder)
    config = transformers.AutoConfig.for_model(
        recipe.model_type,
        text_config=text,
        vision_config=recipe.tower_fields() | tower_fields,
        image_token_id=IMAGE_ID,
        tie_word_embeddings=recipe.decoder.tied,
    )
    model = take_decoder(transformers.AutoModelForImageTextToText.from_config(config), decoder)
    generator = torch.Generator().manual_seed(1)
    for name, values in model.model.visual.named_parameters():
        normal = torch.randn(values.shape, generator=generator)
        if values.dim() > 1:
            normal *= (1.5 if "qkv" in name else 1) / math.sqrt(values[0].numel())
        else:
            normal = 0.3 * normal + name.endswith("weight")
        values.copy_(normal.to(getattr(torch, recipe.decoder.dtype)))
    return model


def _save(model, folder, dtype, published):
    copy.deepcopy(model).to(getattr(torch, dtype)).save_pretrained(folder, save_original_format=published)


def write_qwen(folder, recipe):
    flat = write_text_files(folder, recipe.decoder)
    add_special_tokens(folder, QWEN_TOKENS)
    _save(qwen_model(recipe), folder, recipe.decoder.dtype, recipe.published)
    if not recipe.published:
        transformers.Qwen2VLImageProcessorPil().save_pretrained(folder)
        return folder
    (folder / "preprocessor_config.json").write_text(json.dumps({"min_pixels": 3136, "max_pixels": 12845056}))
    saved = json.loads((folder / "config.json").read_text())
    flat |= {key: saved[key] for key in ("model_type", "architectures")}
    flat["rope_scaling"] = {"type": "mrope"} | _rope(recipe.decoder)
    flat["vision_config"] = recipe.tower_fields() | {"in_chans": 3, "spatial_patch_size": 14}
    (folder / "config.json").write_text(json.dumps(flat))
    if recipe.decoder.group_size:
        tower = {name: values for name, values in load_file(folder / "model.safetensors").items() if "visual." in name}
        write_tensors(
            folder, {name: values.clone() for name, values in tower.items()} | checkpoint_tensors(recipe.decoder), 1
        )
    return folder


def internvl_model(recipe, decoder):
    """In f32: the recipe's tower before any decoder of transformers'."""
    tower = InternVlTower(recipe, {name: values.float() for name, values in image_tensors(recipe).items()}).model
    config = transformers.InternVLConfig(
        vision_config=tower.config.vision_config.to_dict(),
        text_config=decoder.config.to_dict(),
        image_token_id=IMAGE_ID,
        vision_feature_layer=recipe.select_layer,
        tie_word_embeddings=decoder.config.tie_word_embeddings,
    )
    model = take_decoder(transformers.InternVLForConditionalGeneration(config), decoder)
    assert not model.model.load_state_dict(tower.state_dict(), strict=False).unexpected_keys
    return model


def internvl_processor(recipe, **settings):
    size = {"height": recipe.tile, "width": recipe.tile}
    return transformers.GotOcr2ImageProcessorPil(size=size, **IMAGENET_COLOURS, **settings)


def write_internvl(folder, recipe, model, published=True):
    """In transformers' layout."""
    write_byte_level(folder)
    add_special_tokens(folder, INTERNVL_TOKENS)
    _save(model, folder, recipe.decoder.dtype, published)
    internvl_processor(recipe, max_patches=6).save_pretrained(folder)
    return folder


def write_authors_internvl(folder, recipe, decoder, **decoder_fields):
    """In the authors' layout of 2.5 and later, around the tensors and the config that transformers saves."""
    _save(decoder, folder, recipe.decoder.dtype, True)
    decoder_config = json.loads((folder / "config.json").read_text()) | decoder_fields
    tensors = {
        f"language_model.{name}": values.clone() for name, values in load_file(folder / "model.safetensors").items()
    }
    write_tensors(folder, tensors | image_tensors(recipe), 1)
    write_vision_text_files(folder, recipe)
    edit_json(folder / "config.json", llm_config=decoder_config, template="internvl2_5", max_dynamic_patch=6)
    return folder


class ShownImages:
    """A whole model, called as a decoder is, with the inputs that its processor made of some images."""

    def __init__(self, model, inputs, plain_positions=False):
        self._model, self._inputs, self._plain_positions = model, dict(inputs), plain_positions
        self.config = model.config.text_config

    def __call__(self, tokens, use_cache=False):
        inputs = {"pixel_values": self._inputs["pixel_values"]}
        if "image_grid_thw" in self._inputs:
            inputs |= {
                "image_grid_thw": self._inputs["image_grid_thw"],
                "mm_token_type_ids": (tokens == IMAGE_ID).int(),
            }
        if self._plain_positions:
            inputs["position_ids"] = torch.arange(tokens.shape[1]).expand(3, 1, -1)
        return self._model(input_ids=tokens, use_cache=use_cache, **inputs)


def run_with(pipe, images, **options):
    prompt = [user("Is " + " or ".join(["<IMAGE_TOKEN>"] * len(images)) + " a river?", *map(image_part, images))]
    fields = {"temperature": 1.0, "top_k": 0, "random_seed": 1, "ignore_eos": True, "bad_token_ids": [IMAGE_ID]}
    config = GenerationConfig(max_new_tokens=DECODE_STEPS + 1, output_logits="all", **fields)
    response = pipe(prompt, config, **options)
    assert response.finish_reason == "length", response.error_message
    ids = encode(pipe, prompt)
    return Run(len(ids), ids + response.token_ids[:-1], response.logits.numpy())


def pictured_request(seed, grids, new_tokens=40, tile_size=28):
    generator = np.random.default_rng(seed)
    prompt, pictures = [7, 8, 9], []
    for across, down in grids:
        pixels = np.random.default_rng(across).integers(0, 256, (tile_size * down, tile_size * across, 3), np.uint8)
        pictures.append((len(prompt), _core.Picture(pixels)))
        prompt += [IMAGE_ID] * (across * down + 1)
    request = make_request(prompt + generator.integers(1, 500, 9).tolist(), max_new_tokens=new_tokens, logprobs=0)
    for first, picture in reversed(pictures):
        request.add_image(first, picture)
    return request
