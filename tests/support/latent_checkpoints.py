"""Small models with latent attention that transformers builds, and their MTP heads."""

import torch

from support.expert_checkpoints import routed_model
from support.hybrid_checkpoints import Mtp

GLM, V2, V3 = "glm4_moe_lite", "deepseek_v2", "deepseek_v3"
# The least that a GPU runs.
SIZES = {
    "hidden_size": 256,
    "intermediate_size": 128,
    "moe_intermediate_size": 128,
    "num_attention_heads": 4,
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
}
# For the CPU alone.
TINY = {
    "hidden_size": 64,
    "q_lora_rank": 24,
    "kv_lora_rank": 40,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 8,
}


def latent_model(model_type, dtype=torch.float16, dense_layers=1, **fields):
    """In f32, with values that `dtype` holds. Its last layer has experts."""
    fields = SIZES | fields | {"num_hidden_layers": dense_layers + 1}
    fields |= {"num_key_value_heads": fields["num_attention_heads"], "head_dim": fields["qk_rope_head_dim"]}
    if model_type == GLM:
        fields["mlp_layer_types"] = ["dense"] * dense_layers + ["sparse"]
    else:
        fields["first_k_dense_replace"] = dense_layers
    model = routed_model(model_type, dtype, **fields)
    router = model.model.layers[-1].mlp.gate
    if model_type != V2:  # As a parameter, it is saved.
        biases = torch.eye(1, fields["n_routed_experts"])[0] * 2
        router.e_score_correction_bias = torch.nn.Parameter(biases, requires_grad=False)
    return model


class NextLayer(Mtp):
    """An MTP head as DeepSeek-V3 stores it."""

    def __init__(self, target, dtype=torch.float16, build=latent_model, **fields):
        torch.nn.Module.__init__(self)
        width, count = target.config.hidden_size, target.config.n_routed_experts
        self.body = build(target.config.model_type, dtype, 0, **fields).model
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = (
            type(self.body.norm)(width, target.config.rms_norm_eps) for _ in range(2)
        )
        self.fc = torch.nn.Linear(2 * width, width, bias=False)
        self.draw_outer_weights(target, count, 1, dtype)

    def tensors(self):
        names = {
            "body.layers.0.": "",
            "body.norm.": "shared_head.norm.",
            "pre_fc_norm_embedding.": "enorm.",
            "pre_fc_norm_hidden.": "hnorm.",
            "fc.": "eh_proj.",
            "target.model.embed_tokens.": "embed_tokens.",
            "target.lm_head.": "shared_head.head.",
        }
        layer = f"model.layers.{self.target.config.num_hidden_layers}."
        return {
            layer + stored + name.removeprefix(own): values
            for name, values in self.named_parameters()
            for own, stored in names.items()
            if name.startswith(own)
        }
