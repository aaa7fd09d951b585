"""Small encoders that transformers builds and saves, and the files that sentence-transformers puts beside a model."""

import json
import math
import random
import re

import numpy as np
import torch

import tailrace
from support.checkpoint_tokenizers import CORPUS

WORDS = sorted(set(re.findall(r"\w+", " ".join(CORPUS).lower())))
# Real text in several scripts, for real models.
TEXTS = [
    "The capital of France is Paris.",
    "A river runs from the hills to the sea, and carries silt that builds a delta over thousands of years. " * 9,
    "Müller aß zwölf Brötchen, während São Paulo schlief.",
    "Москва — столица России и её крупнейший город.",
    "长江是亚洲最长的河流，全长约六千三百公里。",
    "東京は日本の首都です。ラーメンが美味しい。",
    "القاهرة هي عاصمة مصر وأكبر مدنها.",
    "भारत की राजधानी नई दिल्ली है।",
    "서울은 대한민국의 수도입니다.",
    "def area(r):\n\treturn 3.14 * r ** 2  # 🙂 𓀀",
    "a",
    "",
]
QUERY = "Which city is the capital of France?"


def sentences(*lengths):
    """Of so many words, each of which is one token of `write_word_pieces`."""
    generator = random.Random(repr(lengths))
    return [" ".join(generator.choices(WORDS, k=length)) for length in lengths]


def cosines(some, others):
    some, others = np.asarray(some, np.float64), np.asarray(others, np.float64)
    return (some * others).sum(-1) / np.linalg.norm(some, axis=-1) / np.linalg.norm(others, axis=-1)


def relative_errors(found, expected):
    """Unlike a cosine, it also sees a wrong length."""
    return np.linalg.norm(np.asarray(found) - np.asarray(expected), axis=-1) / np.linalg.norm(expected, axis=-1)


def loaded(folder, device="cpu", **options):
    return tailrace.pipeline(folder, tailrace.TurbomindEngineConfig(device=device, num_threads=1, **options))


def edit_json(path, **fields):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | fields))


def write_word_pieces(folder, family):
    """With BERT's frame around a text or a pair, or with RoBERTa's."""
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

    specials = ["[CLS]", "[PAD]", "[SEP]", "[UNK]"]
    pieces = [*specials, *WORDS, *"[].?:", "sep", "query"]
    tokenizer = Tokenizer(models.WordPiece({piece: id_ for id_, piece in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    pair = "[CLS] $A [SEP] $B:1 [SEP]:1" if family == "bert" else "[CLS] $A [SEP] [SEP] $B [SEP]"
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", pair, [("[CLS]", 0), ("[SEP]", 2)])
    tokenizer.add_special_tokens(specials)
    tokenizer.save(str(folder / "tokenizer.json"))
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (family == "bert")]
    roles = dict(zip(("cls_token", "pad_token", "sep_token", "unk_token"), specials, strict=True))
    edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", **roles)
    edit_json(folder / "tokenizer_config.json", model_input_names=names, model_max_length=400)


def write_encoder(folder, family="bert", kind="AutoModel", dtype=torch.float16, **fields):
    """Returns it in f32, with values that `dtype` holds. Its attention is sharp, and its norms and biases matter."""
    import transformers

    sizes = {"vocab_size": 64, "hidden_size": 192, "intermediate_size": 328, "num_attention_heads": 3}
    sizes |= {"num_hidden_layers": 2, "max_position_embeddings": 402, "pad_token_id": 1, "layer_norm_eps": 0.05}
    config = transformers.AutoConfig.for_model(family, **sizes | {"type_vocab_size": 1 + (family == "bert")} | fields)
    model = getattr(transformers, kind).from_config(config).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for name, values in model.named_parameters():
        normal = torch.randn(values.shape, generator=generator)
        if values.dim() == 1:
            normal = 0.3 * normal + name.endswith("LayerNorm.weight")
        elif "embeddings" not in name:
            normal *= (1.5 if "query" in name or "key" in name else 1) / math.sqrt(values.shape[1])
        values.copy_(normal.to(dtype))
    model.to(dtype).save_pretrained(folder)
    write_word_pieces(folder, family)
    return model.float()


def write_modules(folder, *steps):
    """In the layout of most published models. Each step is a kind, its config and any tensors."""
    from safetensors.torch import save_file

    listed = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, config, *tensors) in enumerate(steps, 1):
        path = f"{index}_{kind}"
        listed.append({"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"})
        (folder / path).mkdir(exist_ok=True)
        if config:
            (folder / path / "config.json").write_text(json.dumps(config))
        if tensors:
            save_file(tensors[0], folder / path / "model.safetensors")
    (folder / "modules.json").write_text(json.dumps(listed))


def pooling(width, *modes, **fields):
    flags = {f"pooling_mode_{mode}": True for mode in modes}
    return "Pooling", {"word_embedding_dimension": width, "pooling_mode_mean_tokens": False, **flags, **fields}


def dense(inputs, outputs, activation, bias=True, **fields):
    generator = torch.Generator().manual_seed(outputs)
    tensors = {"linear.weight": torch.randn(outputs, inputs, generator=generator) / math.sqrt(inputs)}
    tensors |= {"linear.bias": torch.randn(outputs, generator=generator)} if bias else {}
    tensors = {name: values.half().float() for name, values in tensors.items()}
    config = {"in_features": inputs, "out_features": outputs, "bias": bias}
    return "Dense", config | {"activation_function": f"torch.nn.modules.{activation}", **fields}, tensors


NORMALIZE = "Normalize", {}


def their_embedder(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu").float()


def their_reranker(folder):
    from sentence_transformers import CrossEncoder

    return CrossEncoder(str(folder), device="cpu").float()


def scores_in_order(ranked):
    return np.array([document.score for document in sorted(ranked)])
