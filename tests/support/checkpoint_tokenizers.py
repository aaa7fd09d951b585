"""Tiny tokenizers in each family's published format. Each has fewer than 400 ids."""

import base64
import io
import json

CORPUS = [
    "What is the capital of France? The capital of France is Paris.",
    "Describe a river. A river runs from the hills to the sea.",
    "You are a helpful assistant, and the user writes to the system.",
]
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
INTERNLM2_SPECIALS = ["plugin", "interpreter", "action_end", "action_start", "im_end", "im_start"]
GLM4_SPECIALS = [
    *["<|endoftext|>", "[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>"],
    *["<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"],
]


def _write_config(folder, special_ids, **fields):
    added = {str(id_): {"content": text, "special": True} for text, id_ in special_ids.items()}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added, **fields}))


def write_byte_level(folder):
    """tokenizer.json with a ChatML template, as SmolLM2 and Qwen2 have. Returns the fields for config.json."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    ids = {text: tokenizer.token_to_id(text) for text in specials}
    _write_config(folder, ids, tokenizer_class="PreTrainedTokenizerFast", eos_token="<|im_end|>", chat_template=CHATML)
    return {"eos_token_id": ids["<|im_end|>"]}


def write_sentencepiece(folder, **settings):
    """Trains tokenizer.model, and returns it loaded."""
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
        **settings,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def write_internlm2(folder):
    """A SentencePiece model whose unused pieces double as the chat's special tokens."""
    unused = [f"[UNUSED_TOKEN_{number}]" for number in range(141, 147)]
    pieces = write_sentencepiece(folder, vocab_size=340, add_dummy_prefix=False, user_defined_symbols=unused)
    ids = {"<unk>": 0, "<s>": 1, "</s>": 2}
    ids |= {f"<|{name}|>": pieces.piece_to_id(piece) for name, piece in zip(INTERNLM2_SPECIALS, unused, strict=True)}
    _write_config(
        folder,
        ids,
        tokenizer_class="InternLM2Tokenizer",
        add_bos_token=True,
        bos_token="<s>",
        eos_token="</s>",
        chat_template="{{ bos_token }}" + CHATML,
    )
    return {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}


def write_glm4(folder):
    """A tiktoken rank file, with the special tokens after its last rank and no template."""
    merged = [b"th", b"he", b"in", b"er", b"is", b" t", b" a", b"the", b" the", b" is"]
    tokens = [bytes([byte]) for byte in range(256)] + merged
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens)]
    (folder / "tokenizer.model").write_text("".join(lines))
    ids = {text: len(tokens) + offset for offset, text in enumerate(GLM4_SPECIALS)}
    _write_config(folder, ids, tokenizer_class="ChatGLM4Tokenizer", eos_token="<|endoftext|>")
    return {"eos_token_id": [ids[text] for text in ("<|endoftext|>", "<|user|>", "<|observation|>")]}
