"""Small Gemmas that transformers builds, with the published head sizes and weights sharp enough to show a mistake."""

import math

import torch

from support.checkpoints import LOGIT_SPREAD
from support.saved_models import sharp_model

WINDOWED, FULL = "sliding_attention", "full_attention"
GEMMA = {"head_dim": 256, "num_attention_heads": 4, "sliding_window": 37, "final_logit_softcapping": 6.0}
GEMMA3 = GEMMA | {"query_pre_attn_scalar": 168, "num_hidden_layers": 3, "layer_types": [WINDOWED, FULL, WINDOWED]}
GEMMA4 = GEMMA | {"num_hidden_layers": 3, "layer_types": [WINDOWED, WINDOWED, FULL], "hidden_size_per_layer_input": 0}
GEMMA4_LARGE = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_MOE = GEMMA4_LARGE | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2}
GEMMA4_MOE |= {"moe_intermediate_size": 192}
GEMMA4_E = GEMMA4 | {"num_hidden_layers": 6, "layer_types": [WINDOWED, FULL, WINDOWED, WINDOWED, WINDOWED, FULL]}
GEMMA4_E |= {"num_key_value_heads": 1, "num_kv_shared_layers": 3, "use_double_wide_mlp": True}
GEMMA4_E |= {"hidden_size_per_layer_input": 24, "vocab_size_per_layer_input": 517}


def sharpen_decoder(decoder, dtype):
    """Redraws a Gemma decoder's weights, with values that `dtype` holds."""
    generator = torch.Generator().manual_seed(1)
    adds_one = decoder.config.model_type == "gemma3_text"
    for name, values in decoder.state_dict().items():
        normal = torch.randn(values.shape, generator=generator)
        width = values.shape[-1]
        if name == "norm.weight":
            # Random signs keep a tied head from always predicting its own input.
            drawn = normal.sign() * LOGIT_SPREAD
        elif name.endswith("bias"):
            drawn = 0.4 * normal
        elif name.endswith(("q_norm.weight", "k_norm.weight")):
            # Gemma 4 leaves its scores undivided.
            drawn = (1 + 0.3 * normal) * (1.3 if adds_one else 1.4 * width**-0.25)
        elif values.ndim == 1:
            drawn = 1 + 0.3 * normal
        else:
            drawn = normal / math.sqrt(decoder.config.hidden_size_per_layer_input if "tokens_per" in name else width)
        values.copy_((drawn - float(adds_one and "norm" in name)).to(dtype))
    if getattr(decoder.config, "enable_moe_block", False):
        _space_routers(decoder, dtype, generator)


def _space_routers(decoder, dtype, generator):
    """Rounding turns a near tie into another choice. So routers read evenly spaced channels that no layer writes."""
    count, embeddings = decoder.config.num_experts, decoder.embed_tokens.weight
    for index, layer in enumerate(decoder.layers):
        own = slice(index * count, (index + 1) * count)
        ranks = torch.rand(len(embeddings), count, generator=generator).argsort(1)
        embeddings[:, own] = ((3 * ranks / count - 1.5) / math.sqrt(embeddings.shape[1])).to(dtype)
        for norm in (layer.post_attention_layernorm, layer.post_feedforward_layernorm):
            norm.weight[: len(decoder.layers) * count] = 0
        layer.router.scale[own] = 2
        layer.router.proj.weight.div_(8).copy_(layer.router.proj.weight.to(dtype))
        layer.router.proj.weight[:, own] = 24 * torch.eye(count)


def sharp_gemma(model_type, dtype, **fields):
    model = sharp_model(model_type, dtype, **fields)
    sharpen_decoder(model.model, dtype)
    return model
