"""Gemma's and Mistral's vision models as transformers builds and saves them, small and with weights that matter."""

import copy
import functools
import math

import torch
import transformers

from support.checkpoint_tokenizers import write_byte_level
from support.saved_vision_models import IMAGE_ID
from support.vision_checkpoints import add_special_tokens


def sharpen_towers(model):
    """Redraws all but the decoder, with values that either 16-bit type holds."""
    generator = torch.Generator().manual_seed(1)
    for name, values in model.model.state_dict().items():
        if name.startswith("language_model."):
            continue
        drawn = torch.randn(values.shape, generator=generator)
        if values.dim() == 0:
            drawn = (1.2 + 0.2 * drawn) * (1 if name.endswith("max") else -1)
            drawn *= 0.4 if "o_proj" in name or "down_proj" in name else 1
        elif values.dim() == 1:
            drawn = 0.3 * drawn + name.endswith(("weight", "scale"))
            # Gemma 4 leaves its scores undivided, and scales its features up ahead of `std_bias`.
            drawn *= 0.45 if name.endswith(("q_norm.weight", "k_norm.weight")) else 30 if "std_bias" in name else 1
        elif "pos" not in name:
            inputs = len(values) if "mm_input" in name else values[0].numel()
            drawn *= (1.5 if "q_proj" in name or "k_proj" in name else 1) / math.sqrt(inputs)
        values.copy_(drawn.bfloat16().half())
    return model


def around(decoder, model_type, tower, **fields):
    """In f32."""
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=decoder.config.to_dict(),
        vision_config=copy.deepcopy(tower),
        image_token_id=IMAGE_ID,
        tie_word_embeddings=decoder.config.tie_word_embeddings,
        **fields,
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    model.model.language_model.load_state_dict(decoder.model.state_dict())
    model.lm_head.load_state_dict(decoder.lm_head.state_dict())
    return sharpen_towers(model)


def write_with_tower(folder, model, processor, tokens, dtype=torch.float16, published=True):
    write_byte_level(folder)
    add_special_tokens(folder, tokens)
    copy.deepcopy(model).to(dtype).save_pretrained(folder, save_original_format=published)
    processor.save_pretrained(folder)
    return folder


class Shown:
    """A whole model, called as a decoder is. `marks` names the argument that tells it which tokens are images'."""

    def __init__(self, model, inputs, marks=None):
        self._model, self._inputs, self.marks = model, inputs, marks
        self.config = model.config.text_config

    def __call__(self, tokens, use_cache=False):
        marks = {self.marks: (tokens == IMAGE_ID).long()} if self.marks else {}
        if marks and self._model.config.model_type == "gemma4_unified":
            # Left alone it would open its full layers too, which neither `generate` nor the other sizes do.
            rows, positions = self._model.get_input_embeddings()(tokens), torch.arange(tokens.shape[1])[None]
            masks = self._model.create_masks_for_generate(self._model.config, rows, None, None, positions, **marks)
            marks = {"attention_mask": masks}
        return self._model(input_ids=tokens, use_cache=use_cache, **self._inputs, **marks)


def text_of(pipe, ids, image_token):
    """With `image_token` for each of an image's rows."""
    spell = functools.partial(pipe._runner.vocabulary.to_bytes, skip_special=False)
    return b"".join(image_token.encode() if id_ == IMAGE_ID else spell([id_]) for id_ in ids).decode()
