"""What the writers of full-size random checkpoints share."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tokenizers
import torch
from safetensors.torch import save

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def write_tokenizer(folder: Path, vocabulary: int) -> None:
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(vocabulary)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    settings["chat_template"] = "{% for m in messages %}{{ m['content'] }} {% endfor %}"
    text = (folder / "tokenizer.json").read_text().replace('"w2":', '"</s>":')
    (folder / "tokenizer.json").write_text(text)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_repeated(
    folder: Path, tensors: dict[str, torch.Tensor], layers: list[str], part: str = "mlp"
) -> dict[str, str]:
    """Every layer's file repeats the same bytes under its own names, which is many times faster than drawing them."""
    stored = memoryview(save(tensors))
    header_end = 8 + int.from_bytes(stored[:8], "little")
    places = json.loads(bytes(stored[8:header_end]))

    def write_layer(layer: str) -> dict[str, str]:
        entries = {f"{layer}.{name}": place for name, place in places.items()}
        header = json.dumps({"__metadata__": {"format": "pt"}} | entries).encode()
        header += b" " * (-len(header) % 8)
        name = f"{layer.replace('.', '-')}-{part}.safetensors"
        with (folder / name).open("wb") as file:
            file.writelines([len(header).to_bytes(8, "little"), header, stored[header_end:]])
        return dict.fromkeys(entries, name)

    with ThreadPoolExecutor() as pool:
        return {name: file for part in pool.map(write_layer, layers) for name, file in part.items()}
