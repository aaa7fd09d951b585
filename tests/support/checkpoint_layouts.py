"""Each family's published config and tensor names.

A module is a dict of tensors whose first axis is the output, so fusing modules is the same for dense and 4-bit ones.
"""

import torch


def _concatenate(modules, groups=1):
    """With several groups, each holds its share of every module in turn."""
    return {
        part: torch.cat([module[part].unflatten(0, (groups, -1)) for module in modules], dim=1).flatten(0, 1)
        for part in modules[0]
    }


def _standard_config(recipe):
    config = {
        "vocab_size": recipe.vocabulary,
        "hidden_size": recipe.hidden_size,
        "intermediate_size": recipe.intermediate_size,
        "num_hidden_layers": recipe.layers,
        "num_attention_heads": recipe.heads,
        "num_key_value_heads": recipe.kv_heads,
        "hidden_act": "silu",
        "max_position_embeddings": recipe.positions,
        "rms_norm_eps": recipe.epsilon,
        "rope_theta": recipe.rope_theta,
        "rope_scaling": recipe.rope_scaling,
    }
    if recipe.heads * recipe.head_dim != recipe.hidden_size:
        config["head_dim"] = recipe.head_dim
    return config


def llama_config(recipe):
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "attention_bias": recipe.biased,
        "mlp_bias": recipe.biased,
        **_standard_config(recipe),
    }


def qwen2_config(recipe):
    return {
        "architectures": ["Qwen2ForCausalLM"],
        "model_type": "qwen2",
        "use_sliding_window": False,
        "sliding_window": 32,
        "max_window_layers": 1,
        **_standard_config(recipe),
    }


def internlm2_config(recipe):
    return {
        "architectures": ["InternLM2ForCausalLM"],
        "model_type": "internlm2",
        "bias": recipe.biased,
        **_standard_config(recipe),
    }


def glm4_config(recipe):
    return {
        "architectures": ["ChatGLMModel"],
        "model_type": "chatglm",
        "padded_vocab_size": recipe.vocabulary,
        "hidden_size": recipe.hidden_size,
        "ffn_hidden_size": recipe.intermediate_size,
        "num_layers": recipe.layers,
        "num_attention_heads": recipe.heads,
        "multi_query_attention": True,
        "multi_query_group_num": recipe.kv_heads,
        "kv_channels": recipe.head_dim,
        "seq_length": recipe.positions,
        "layernorm_epsilon": recipe.epsilon,
        "rope_ratio": recipe.rope_theta / 10000,
        "add_qkv_bias": True,
        "add_bias_linear": recipe.biased,
        "apply_query_key_layer_scaling": True,
        "apply_residual_connection_post_layernorm": False,
        "post_layer_norm": True,
        "rmsnorm": True,
    }


def llama_modules(_recipe, outer, layers):
    modules = {"model.embed_tokens": outer["embeddings"], "model.norm": outer["norm"], "lm_head": outer["head"]}
    for index, layer in enumerate(layers):
        at = f"model.layers.{index}."
        modules[at + "input_layernorm"] = layer["attention_norm"]
        modules |= {f"{at}self_attn.{name}_proj": layer[name] for name in "qkvo"}
        modules[at + "post_attention_layernorm"] = layer["mlp_norm"]
        modules |= {f"{at}mlp.{name}_proj": layer[name] for name in ("gate", "up", "down")}
    return modules


def internlm2_modules(recipe, outer, layers):
    modules = {"model.tok_embeddings": outer["embeddings"], "model.norm": outer["norm"], "output": outer["head"]}
    for index, layer in enumerate(layers):
        at = f"model.layers.{index}."
        modules |= {
            at + "attention_norm": layer["attention_norm"],
            at + "attention.wqkv": _concatenate([layer[name] for name in "qkv"], groups=recipe.kv_heads),
            at + "attention.wo": layer["o"],
            at + "ffn_norm": layer["mlp_norm"],
            at + "feed_forward.w1": layer["gate"],
            at + "feed_forward.w3": layer["up"],
            at + "feed_forward.w2": layer["down"],
        }
    return modules


def glm4_modules(recipe, outer, layers):
    modules = {
        "transformer.embedding.word_embeddings": outer["embeddings"],
        "transformer.encoder.final_layernorm": outer["norm"],
        "transformer.output_layer": outer["head"],
        # As published, this table lacks `rope_ratio`, so a reader that used it would be wrong.
        "transformer.rotary_pos_emb": {"inv_freq": 10000 ** -torch.arange(0, 1, 4 / recipe.head_dim)},
    }
    for index, layer in enumerate(layers):
        at = f"transformer.encoder.layers.{index}."
        modules |= {
            at + "input_layernorm": layer["attention_norm"],
            at + "self_attention.query_key_value": _concatenate([layer[name] for name in "qkv"]),
            at + "self_attention.dense": layer["o"],
            at + "post_attention_layernorm": layer["mlp_norm"],
            at + "mlp.dense_h_to_4h": _concatenate([layer["gate"], layer["up"]]),
            at + "mlp.dense_4h_to_h": layer["down"],
        }
    return modules


def native_glm_modules(recipe, outer, layers):
    """The names of transformers' own GlmForCausalLM."""
    modules = llama_modules(recipe, outer, layers)
    for index in range(len(layers)):
        at = f"model.layers.{index}.mlp."
        modules[at + "gate_up_proj"] = _concatenate([modules.pop(at + "gate_proj"), modules.pop(at + "up_proj")])
    return modules
