"""Small models that transformers builds and saves itself, with weights sharp enough to show a mistake."""

import copy
import math

import torch

from support.checkpoints import LOGIT_SPREAD, SCORE_SPREAD

# No tile divides these, and heads * head_dim is not hidden_size.
AWKWARD = {
    "vocab_size": 517,
    "hidden_size": 320,
    "intermediate_size": 416,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 0.05,
}


def _sharp_values(name, shape, generator):
    normal = torch.randn(shape, generator=generator)
    if name.endswith("bias"):
        return 0.4 * normal
    if name == "model.norm.weight":
        # Random signs keep a tied head from always predicting its own input.
        return normal.sign() * LOGIT_SPREAD / math.sqrt(shape[0])
    gain = math.sqrt(SCORE_SPREAD) if name.split(".")[-2][:2] in ("q_", "k_") else 1
    if "norm" in name:
        return gain * (1 + 0.3 * normal)
    return gain * normal / math.sqrt(shape[1]) if "proj" in name else normal


def sharp_model(model_type, dtype=torch.float16, **fields):
    """In f32, with values that `dtype` holds."""
    import transformers

    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(AWKWARD | fields))
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for name, values in model.named_parameters():
        values.copy_(_sharp_values(name, values.shape, generator).to(dtype))
    return model


def save_model(model, folder, dtype=torch.float16):
    copy.deepcopy(model).to(dtype).save_pretrained(folder)
    return folder
