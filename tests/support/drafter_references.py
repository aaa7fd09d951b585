"""Learned drafters in plain PyTorch: float32, with no cache, read from the same folders as the engine reads.

Stream i is the residual that enters the target's layer i, which is transformers' `hidden_states[i]`.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from torch.nn import functional
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb


@dataclass
class Proposal:
    logits: torch.Tensor  # The head's, with a row for each draft.
    scores: torch.Tensor  # What each draft maximises: the logits after any Markov bias or selector.
    drafts: list[int]


class _Reference:
    def __init__(self, config, tensors, target):
        self.target = target
        self.fields = config | config.get("transformer_layer_config", {}) | config.get("dflash_config", {})
        self.tensors = {
            name.replace("midlayer.", "layers.0."): values.float() if values.is_floating_point() else values
            for name, values in tensors.items()
        }
        self.config = transformers.AutoConfig.for_model(**config.get("transformer_layer_config", config))
        self.rotary = LlamaRotaryEmbedding(self.config)
        self.embeddings = self.tensors.get("embed_tokens.weight", target.get_input_embeddings().weight)
        self.head = self.tensors.get("lm_head.weight", target.get_output_embeddings().weight)
        self.head_tokens = torch.arange(len(self.head)) + self.tensors.get("d2t", 0)

    def linear(self, name, values):
        return functional.linear(values, self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias"))

    def norm(self, name, values):
        return functional.rms_norm(values, values.shape[-1:], self.tensors[f"{name}.weight"], self.config.rms_norm_eps)

    def mlp(self, layer, values):
        gate, up = (self.linear(f"{layer}.mlp.{name}", values) for name in ("gate_proj", "up_proj"))
        return self.linear(f"{layer}.mlp.down_proj", functional.silu(gate) * up)

    def attention(self, layer, rows, count, causal=True, window=None):
        """Row i is at position i. The last `count` rows attend, and theirs are the outputs."""
        name = f"{layer}.self_attn"
        positions = torch.arange(len(rows))
        cos, sin = self.rotary(rows, positions[None])

        def heads(part, count):
            values = self.linear(f"{name}.{part}_proj", rows[-count:]).unflatten(1, (-1, self.config.head_dim))
            if f"{name}.{part}_norm.weight" in self.tensors:
                values = self.norm(f"{name}.{part}_norm", values)
            values = values.transpose(0, 1)[None]
            return values if part == "v" else apply_rotary_pos_emb(values, values, cos[:, -count:], sin[:, -count:])[0]

        distances = positions[-count:, None] - positions
        visible = (distances.abs() < (window or len(rows))) & ((distances >= 0) | (not causal))
        queries, keys, values = heads("q", count), heads("k", len(rows)), heads("v", len(rows))
        mixed = functional.scaled_dot_product_attention(queries, keys, values, visible, enable_gqa=True)
        return self.linear(f"{name}.o_proj", mixed[0].transpose(0, 1).flatten(1))

    @torch.inference_mode()
    def streams(self, tokens):
        """[layers + 1, tokens, hidden]. The last has had the final norm."""
        return torch.cat(
            self.target.model(torch.tensor([tokens]), use_cache=False, output_hidden_states=True).hidden_states
        )

    @torch.inference_mode()
    def propose(self, tokens, count, following=None, streams=None):
        """Drafts `count` tokens after `tokens`, whose last is the newest, which the target has not seen.

        Each row follows from the drafts before it, or from those of `following` if that is given. `streams` may be
        those of any text that begins with `tokens[:-1]`, to save running the target again.
        """
        streams = self.streams(tokens[:-1]) if streams is None else streams[:, : len(tokens) - 1]
        rows = self.rows(tokens, count, streams)
        logits, scores, drafts = [], [], []
        for index in range(count):
            row_logits, row_scores = rows.send((following or drafts)[index - 1] if index else None)
            logits.append(row_logits)
            scores.append(row_scores)
            drafts.append(int(self.head_tokens[row_scores.argmax()]))
        return Proposal(torch.stack(logits), torch.stack(scores), drafts)

    def rows(self, tokens, count, streams):
        """Yields each draft's logits and scores, and is sent the token that was chosen."""
        raise NotImplementedError


class _Eagle(_Reference):
    """Row t pairs the target's features at t with token t + 1. A draft's row takes the last row's output for those."""

    def rows(self, tokens, count, streams):
        features, tokens = self.features(streams), tokens[1:]
        for _ in range(count):
            fed_back, state = self.last_row(self.embeddings[tokens], features)
            logits = self.head @ state[0]
            tokens = [*tokens, (yield logits, logits)]
            features = torch.cat([features, fed_back])

    def layer(self, residual, rows):
        residual = residual[-1:] + self.attention("layers.0", rows, 1)
        return residual + self.mlp("layers.0", self.norm("layers.0.post_attention_layernorm", residual))

    def features(self, streams):
        return streams[-1]

    def last_row(self, embedded, features):
        """What the next row takes for features, and what the head takes."""
        rows = self.linear("fc", torch.cat([embedded, features], 1))
        state = self.layer(rows, rows)
        return state, state


class _Eagle3(_Eagle):
    def features(self, streams):
        layers = len(streams) - 1
        tapped = list(streams[self.fields.get("eagle_aux_hidden_state_layer_ids") or [2, layers // 2, layers - 3]])
        if self.fields.get("fc_norm"):
            tapped = [self.norm(f"fc_norm.{index}", stream) for index, stream in enumerate(tapped)]
        joined = torch.cat(tapped, 1)
        return self.linear("fc", self.norm("input_norm", joined) if self.fields.get("norm_before_fc") else joined)

    def last_row(self, embedded, features):
        normed = self.norm("layers.0.hidden_norm", features)
        rows = torch.cat([self.norm("layers.0.input_layernorm", embedded), normed], 1)
        residual = self.layer(normed if self.fields.get("norm_before_residual") else features, rows)
        state = self.norm("norm", residual)
        return state if self.fields.get("norm_output") else residual, state


class _BlockDrafter(_Reference):
    """DFlash, DSpark and DFlash 2."""

    markov_candidates = None  # If set, only so many of a row's best tokens can be drafted.

    def rows(self, tokens, count, streams):
        fields = self.fields
        taps = fields.get("aux_hidden_state_layer_ids") or [layer + 1 for layer in fields["target_layer_ids"]]
        context = self.norm("hidden_norm", self.linear("fc", torch.cat(list(streams[taps]), 1)))
        # Either each row predicts the next position, or each mask predicts its own.
        predicts_next = fields.get("sample_from_anchor", "markov_rank" in fields)
        block = self.embeddings[[tokens[-1]] + [fields["mask_token_id"]] * (count - predicts_next)]
        for index in range(self.config.num_hidden_layers):
            block = self.layer(index, context, block)
        previous = tokens[-1]
        for state in self.norm("norm", block[-count:]):
            logits = self.head @ state
            previous = yield logits, self.scores(logits, state, previous)

    def layer(self, index, context, block):
        layer = f"layers.{index}"
        sliding = self.config.layer_types[index] == "sliding_attention"
        causal = self.fields.get("is_causal", sliding and not self.fields.get("sliding_window_non_causal"))
        window = self.fields["sliding_window"] if sliding else None

        def attend(rows):
            return self.attention(layer, torch.cat([context, rows]), len(rows), causal, window)

        normed = self.norm(f"{layer}.input_layernorm", block)
        block = block + self.filtered(f"{layer}.attention_conv", attend, normed)
        normed = self.norm(f"{layer}.post_attention_layernorm", block)
        return block + self.filtered(f"{layer}.mlp_conv", lambda rows: self.mlp(layer, rows), normed)

    def filtered(self, name, sublayer, rows):
        """DFlash 2 convolves a sublayer's input and output along the block, with kernels that the input adjusts."""
        if (base := self.tensors.get(f"{name}.base_kernel")) is None:
            return sublayer(rows)
        adjustments = self.linear(f"{name}.kernel_projection", rows).unflatten(1, (*base.shape[:2], -1))
        kernels = base + adjustments.repeat_interleave(self.fields["conv_group_size"], -1)

        def convolve(side, values):
            result = torch.zeros_like(values)
            for tap in range(base.shape[1]):
                result[tap:] += kernels[tap:, side, tap] * values[: len(values) - tap]
            return result

        return convolve(1, sublayer(convolve(0, rows)))

    def scores(self, logits, state, previous):
        if self.fields.get("markov_rank"):
            bias = self.linear("markov_head.markov_w2", self.tensors["markov_head.markov_w1.weight"][previous])
            candidates = self.markov_candidates or len(logits)
        elif candidates := self.fields.get("selector_top_k"):
            before = self.tensors["candidate_selector.predecessor_codebook"]
            after = self.tensors["candidate_selector.successor_codebook"]
            bias = after @ (before[previous] * self.linear("candidate_selector.hidden_projection", state))
        else:
            return logits
        return (logits + bias).masked_fill(logits < logits.topk(candidates).values[-1], -torch.inf)


def reference_drafter(folder, method, target, markov_candidates=None):
    """`target` is the model in transformers. DSpark's authors bias every token, which `markov_candidates` can limit."""
    folder = Path(folder)
    pickled = folder / "pytorch_model.bin"
    tensors = torch.load(pickled, weights_only=True) if pickled.exists() else load_file(folder / "model.safetensors")
    kind = {"eagle": _Eagle, "eagle3": _Eagle3, "dflash": _BlockDrafter, "dspark": _BlockDrafter}[method]
    reference = kind(json.loads((folder / "config.json").read_text()), tensors, target)
    reference.markov_candidates = markov_candidates
    return reference
