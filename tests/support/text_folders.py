"""Folders that hold a tokenizer of each kind that we read, and an independent encoder for each."""

import base64
import json
import shutil

import sentencepiece
import tiktoken
import tokenizers
from hypothesis import strategies as st

from support import checkpoint_tokenizers as tiny

GLM4_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
WORDS = [
    "the",
    " river",
    " is",
    "He'll",
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "12345",
    "é",
    "e\u0301",
    "中文",
    "——",
    "🌊",
    "\0",
]
TEXTS = st.lists(st.sampled_from(WORDS) | st.text(st.characters(codec="utf-8"), max_size=4), max_size=10).map("".join)


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def write_llama_sentencepiece(folder):
    """As Llama 2's: a dummy space leads each text."""
    tiny.write_sentencepiece(folder, vocab_size=330)
    edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", bos_token="<s>", eos_token="</s>")


def write_metaspace(folder):
    """As Mistral's tokenizer.json: byte fallback, a space before the first word only, and a BOS."""
    pieces = [
        "<unk>",
        "<s>",
        "</s>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *"▁theisrv",
        "▁t",
        "he",
        "▁the",
        "is",
    ]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("i", "s")]
    ids = {piece: index for index, piece in enumerate(pieces)}
    model = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    model.add_special_tokens(pieces[:3])
    model.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = tokenizers.decoders
    model.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)])
    model.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    model.save(str(folder / "tokenizer.json"))
    template = "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content | trim }}{{ eos_token }}{% endfor %}"
    edit_json(folder / "tokenizer_config.json", bos_token="<s>", eos_token="</s>", chat_template=template)


def write_words(folder):
    """As the benchmark's: token i is the word "w<i>"."""
    model = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{i}": i for i in range(515) if i != 2} | {"</s>": 2}, "w0")
    )
    model.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    model.save(str(folder / "tokenizer.json"))
    template = "{% for m in messages %}{{ m['content'] }} {% endfor %}"
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>", "chat_template": template}))


def write_qwen2_merges(folder):
    tiny.write_byte_level(folder)
    tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    edit_json(folder / "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer")


def _transformers_encoder(folder):
    import transformers

    kind = transformers.PreTrainedTokenizerFast if (folder / "tokenizer.json").exists() else transformers.Qwen2Tokenizer
    return kind.from_pretrained(folder).encode


def _sentencepiece_encoder(folder):
    model = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    return lambda text: model.encode(text, add_bos=True)


def _tiktoken_encoder(folder):
    lines = map(str.split, (folder / "tokenizer.model").read_text().splitlines())
    ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
    return tiktoken.Encoding("glm4", pat_str=GLM4_WORDS, mergeable_ranks=ranks, special_tokens={}).encode


# The family, what writes the folder (or the name of a published one), and what makes the independent encoder.
KINDS = {
    "byte-level": ("llama", tiny.write_byte_level, _transformers_encoder),
    "metaspace": ("llama", write_metaspace, _transformers_encoder),
    "merges": ("qwen2", write_qwen2_merges, _transformers_encoder),
    "llama": ("llama", write_llama_sentencepiece, _sentencepiece_encoder),
    "internlm2": ("internlm2", tiny.write_internlm2, _sentencepiece_encoder),
    "glm4": ("glm4", tiny.write_glm4, _tiktoken_encoder),
    "published-smollm2": ("llama", None, _transformers_encoder),
    "published-qwen2": ("qwen2", "InternVL2-1B", _transformers_encoder),
    "published-internlm2": ("internlm2", "internlm2-chat-7b", _sentencepiece_encoder),
    "published-glm4": ("glm4", "glm-4-9b-chat", _tiktoken_encoder),
}


def text_folder(kind, request):
    source = KINDS[kind][1]
    if source is None:
        return request.getfixturevalue("smollm2")
    folder = request.getfixturevalue("tmp_path_factory").mktemp(kind)
    if callable(source):
        source(folder)
        return folder
    # Without config.json, whose code transformers would ask to run.
    for path in (request.getfixturevalue("shared_checkpoints") / source).iterdir():
        if path.name != "config.json":
            shutil.copyfile(path, folder / path.name)
    return folder
