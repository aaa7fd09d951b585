"""The checkpoints of `vision_checkpoints` in transformers' classes, in f32.

transformers has no XComposer, so its tiling, separators and Partial LoRA are written here, around CLIP and Llama.
"""

import math
import re

import numpy as np
import torch
import transformers
from PIL import Image
from torch.nn import functional

from support.checkpoints import reference_model
from support.vision_checkpoints import CLIP, PATCH, image_tensors

_CLIP_COLOURS = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
IMAGENET_COLOURS = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_INTERNVL_NAMES = {
    r"^vision_model\.": "vision_tower.",
    r"class_embedding$": "cls_token",
    r"position_embedding$": "position_embeddings",
    r"patch_embedding\.": "patch_embeddings.projection.",
    r"\.layers\.": ".layer.",
    r"\.attn\.proj\.": ".attention.projection_layer.",
    r"\.attn\.": ".attention.",
    r"\.norm1\.": ".layernorm_before.",
    r"\.norm2\.": ".layernorm_after.",
    r"\.ls(\d)$": r".lambda_\1",
    r"^mlp1\.0": "multi_modal_projector.layer_norm",
    r"^mlp1\.1": "multi_modal_projector.linear_1",
    r"^mlp1\.3": "multi_modal_projector.linear_2",
}


def _tower_sizes(recipe):
    sizes = {
        "hidden_size": recipe.hidden_size,
        "intermediate_size": recipe.intermediate_size,
        "num_hidden_layers": recipe.layers,
    }
    return sizes | {"num_attention_heads": recipe.heads, "image_size": recipe.tile, "patch_size": PATCH}


def xcomposer_picture(kind, tile, image, budget):
    """[height, width, 3] bytes."""
    if kind == "vl":
        return np.array(image.resize((tile, tile), Image.Resampling.BICUBIC))
    if image.width < image.height:
        lying = Image.fromarray(np.array(image).swapaxes(0, 1))
        return xcomposer_picture(kind, tile, lying, budget).swapaxes(0, 1)
    ratio, across = image.width / image.height, 1
    while (across + 1) * math.ceil((across + 1) / ratio) <= budget:
        across += 1
    if kind == "2.5":
        across = min(across, math.ceil(image.width / tile))
    pixels = np.array(image.resize((across * tile, int(across * tile / ratio)), Image.Resampling.BILINEAR))
    padding = math.ceil(len(pixels) / tile) * tile - len(pixels)
    above = padding // 2 if kind == "4khd" else 0
    return np.pad(pixels, ((above, padding - above), (0, 0), (0, 0)), constant_values=255)


class XComposerTower:
    def __init__(self, recipe, tensors):
        self._recipe, self._tensors = recipe, tensors
        self.model = transformers.CLIPVisionModel(transformers.CLIPVisionConfig(**_tower_sizes(recipe))).eval()
        names = self.model.state_dict()
        self.model.load_state_dict({name: tensors[CLIP + name.removeprefix("vision_model.")] for name in names})

    def __call__(self, image, budget):
        recipe, tensors, tile = self._recipe, self._tensors, self._recipe.tile
        mean, deviation = map(torch.tensor, _CLIP_COLOURS)
        pixels = torch.from_numpy(xcomposer_picture(recipe.kind, tile, image, budget))
        planes = ((pixels / 255 - mean) / deviation).permute(2, 0, 1)[None]
        if recipe.kind == "vl":
            rows = self._patches(planes).flatten(0, 1)
        else:
            whole = self._patches(functional.interpolate(planes, (tile, tile), mode="bicubic"))
            lines = [torch.cat([*map(self._patches, line.split(tile, 3))], 1) for line in planes.split(tile, 2)]
            rows = torch.cat([self._merged(whole), tensors["plora_glb_GN"][0], self._merged(torch.cat(lines))])
        hidden = functional.gelu(
            functional.linear(rows, tensors["vision_proj.0.weight"], tensors["vision_proj.0.bias"])
        )
        return functional.linear(hidden, tensors["vision_proj.2.weight"], tensors["vision_proj.2.bias"])

    def _patches(self, tile):
        side = self._recipe.tile // PATCH
        return self.model(tile).last_hidden_state[0, 1:].unflatten(0, (side, side))

    def _merged(self, patches):
        grid = torch.cat([patches[down::2, across::2] for down in (0, 1) for across in (0, 1)], 2)
        return torch.cat([grid, self._tensors["plora_sub_GN"][0].expand(len(grid), 1, -1)], 1).flatten(0, 1)


def internvl_tiles(tile, image, budget):
    """Normalised, with the thumbnail last."""
    processor = transformers.GotOcr2ImageProcessorPil(size={"height": tile, "width": tile}, **IMAGENET_COLOURS)
    return processor([image], crop_to_patches=True, max_patches=budget, return_tensors="pt").pixel_values


class InternVlTower:
    def __init__(self, recipe, tensors):
        self._recipe, small = recipe, recipe.kind == "300m"
        tower = _tower_sizes(recipe) | {"attention_bias": small, "use_qk_norm": not small, "use_mean_pooling": True}
        tower["norm_type"] = "layer_norm" if small else "rms_norm"
        text = {
            "model_type": "llama",
            "hidden_size": recipe.decoder.hidden_size,
            "num_hidden_layers": 0,
            "vocab_size": 3,
        }
        config = transformers.InternVLConfig(vision_config=tower, text_config=text)
        with torch.device("meta"):
            self.model = transformers.InternVLModel(config).eval()
        del self.model.language_model
        weights = {}
        for name, tensor in tensors.items():
            for pattern, replacement in _INTERNVL_NAMES.items():
                name = re.sub(pattern, replacement, name)
            if ".qkv." in name:
                parts = zip("qkv", tensor.chunk(3), strict=True)
                weights |= {name.replace(".qkv.", f".{letter}_proj."): part for letter, part in parts}
            else:
                weights[name] = tensor
        self.model.load_state_dict(weights, assign=True)

    def encode(self, tiles):
        rows = self.model.get_image_features(tiles, vision_feature_layer=self._recipe.select_layer).pooler_output
        grids = rows.unflatten(1, (math.isqrt(rows.shape[1]), -1))
        return (grids.transpose(1, 2) if self._recipe.ps_version == "v1" else grids).flatten(0, 2)

    def __call__(self, image, budget):
        return self.encode(internvl_tiles(self._recipe.tile, image, budget))


class VisionReference:
    """Called as a decoder of transformers' is, once `show` has said which rows are images'."""

    def __init__(self, recipe, lora=True):
        tensors = {name: tensor.float() for name, tensor in image_tensors(recipe).items()}
        self.tower = (XComposerTower if recipe.is_xcomposer else InternVlTower)(recipe, tensors)
        self.decoder = reference_model(recipe.decoder)
        self.config = self.decoder.config
        if recipe.is_xcomposer and lora:
            for index, layer in enumerate(self.decoder.model.layers):
                self._add_partial_lora(recipe, tensors, f"model.layers.{index}.", layer)

    def _add_partial_lora(self, recipe, tensors, prefix, layer):
        def attach(linear, name, rows=lambda lora_b: lora_b, scale=1):
            lora_a, lora_b = (tensors[f"{prefix}{name}.Plora_{part}.weight"] for part in "AB")

            def add_term(_, inputs, output):
                output[0, self._places] += scale * inputs[0][0, self._places] @ lora_a.T @ rows(lora_b).T

            linear.register_forward_hook(add_term)

        def heads(among_group):
            shape = recipe.decoder.kv_heads, -1, recipe.decoder.head_dim
            return lambda lora_b: lora_b.unflatten(0, shape)[:, among_group].flatten(0, 2)

        attention, mlp = layer.self_attn, layer.mlp
        for name, among_group in (("q", slice(-2)), ("k", slice(-2, -1)), ("v", slice(-1, None))):
            scale = 2 if recipe.kind == "4khd" else 1
            attach(getattr(attention, f"{name}_proj"), "attention.wqkv", heads(among_group), scale)
        attach(attention.o_proj, "attention.wo")
        for number, linear in enumerate((mlp.gate_proj, mlp.down_proj, mlp.up_proj), 1):
            attach(linear, f"feed_forward.w{number}")

    @torch.inference_mode()
    def show(self, places, images):
        """`images` are pairs of an image and its tile budget; their rows go at `places`."""
        self._places = places
        self._rows = torch.cat([self.tower(image, budget) for image, budget in images])

    def __call__(self, tokens, use_cache=False):
        embeddings = self.decoder.get_input_embeddings()(tokens)
        embeddings[0, self._places] = self._rows
        return self.decoder(inputs_embeds=embeddings, use_cache=use_cache)
