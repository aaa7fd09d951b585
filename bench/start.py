"""Times a new process from its launch to its first token, on random checkpoints of full size, and prints a table.

On a GPU: the 7B in AWQ from cached files and from a cold disk, and InternVL2-26B (51 GB) at two ranks on one GPU.
With `--device cpu`: a 16-bit 1.8B, or `--model`. Cached figures are medians of three, after one untimed start.
"Own memory" leaves out the page cache. "Resident" is the kernel's peak figure, which counts mapped files too.

    start.py [--device cpu] [--folder DISK] [--large-folder /dev/shm] [--model FOLDER] [--tiny]
"""

import argparse
import dataclasses
import json
import math
import multiprocessing
import os
import re
import select
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

CHILD = """
import json, sys, time
began = time.perf_counter()
from tailrace import GenerationConfig, TurbomindEngineConfig, pipeline
imported = time.perf_counter()
with pipeline(sys.argv[1], TurbomindEngineConfig(**json.loads(sys.argv[2])), log_level="ERROR") as pipe:
    loaded = time.perf_counter()
    reply = pipe("w5 w6 w7 w8 w9 w10 w11 w12", GenerationConfig(max_new_tokens=1, ignore_eos=True))
    assert reply.generate_token_len == 1, reply
    print(json.dumps([imported - began, loaded - imported, time.perf_counter() - loaded]), flush=True)
"""
# Layers, hidden_size, heads and FFN, of the decoder and of the tower.
INTERNVL2_26B = (48, 6144, 48, 16384), (45, 3200, 25, 12800)
TINY_INTERNVL2 = (2, 1024, 8, 256), (2, 256, 2, 256)
TINY_DECODER = (8, 256, 2, 2, 256, 512)
SHARDS = 11
Shapes = dict[str, tuple[int, ...]]


def internvl2(tiny: bool) -> tuple[dict[str, Any], Shapes]:
    """Its config and its tensors."""
    decoder, tower = TINY_INTERNVL2 if tiny else INTERNVL2_26B
    keys = ("num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size")
    vocabulary = 515 if tiny else 92553
    text = {"model_type": "internlm2", "vocab_size": vocabulary, "num_key_value_heads": 8, "bias": False}
    text |= {"max_position_embeddings": 32768, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
    config = {"model_type": "internvl_chat", "ps_version": "v2", "dynamic_image_size": True, "use_thumbnail": True}
    config |= {"max_dynamic_patch": 12, "llm_config": text | dict(zip(keys, decoder, strict=True))}
    config["vision_config"] = {"image_size": 448} | dict(zip(keys, tower, strict=True))

    layers, hidden_size, _, ffn = decoder
    weights: Shapes = {"model.tok_embeddings": (vocabulary, hidden_size), "output": (vocabulary, hidden_size)}
    block: Shapes = {"attention.wqkv": (hidden_size + 2048, hidden_size), "attention.wo": (hidden_size, hidden_size)}
    block |= {
        "feed_forward.w1": (ffn, hidden_size),
        "feed_forward.w3": (ffn, hidden_size),
        "feed_forward.w2": (hidden_size, ffn),
    }
    block |= {"attention_norm": (hidden_size,), "ffn_norm": (hidden_size,)}
    weights |= {f"model.layers.{layer}.{name}": block[name] for layer in range(layers) for name in block}
    shapes = {
        f"language_model.{name}.weight": shape for name, shape in (weights | {"model.norm": (hidden_size,)}).items()
    }

    def biased(name: str, *shape: int) -> Shapes:
        return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}

    layers, inner, _, ffn = tower
    block = {f"{name}.weight": (inner,) for name in ("norm1", "norm2", "attn.q_norm", "attn.k_norm")}
    block |= {"ls1": (inner,), "ls2": (inner,), "attn.qkv.weight": (3 * inner, inner)}
    block |= biased("attn.proj", inner, inner) | biased("mlp.fc1", ffn, inner) | biased("mlp.fc2", inner, ffn)
    shapes |= {f"vision_model.encoder.layers.{layer}.{name}": block[name] for layer in range(layers) for name in block}
    shapes["vision_model.embeddings.class_embedding"] = (1, 1, inner)
    shapes["vision_model.embeddings.position_embedding"] = (1, 1025, inner)
    shapes |= biased("vision_model.embeddings.patch_embedding", inner, 3, 14, 14) | biased("mlp1.0", 4 * inner)
    return config, shapes | biased("mlp1.1", hidden_size, 4 * inner) | biased("mlp1.3", hidden_size, hidden_size)


def shard_header(shapes: Shapes) -> tuple[bytes, int]:
    """The start of a safetensors file, and how many bytes follow it."""
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text, end


def write_shard(path: Path, shapes: Shapes, filling: memoryview) -> None:
    header, end = shard_header(shapes)
    with path.open("wb") as file:
        file.write(header)
        for offset in range(0, end, len(filling)):
            file.write(filling[: end - offset])


def write(folder: Path, name: str, tiny: bool) -> None:
    """Runs in a process of its own, so that the one that measures holds neither PyTorch's memory nor the GPU."""
    import torch

    import random_awq

    if name != "internvl2-26b":
        shape, _, kind = name.partition(" ")
        if tiny:
            random_awq.SHAPES[shape] = TINY_DECODER
        random_awq.write(folder, shape, "awq" if kind == "awq" else "fp16")
        return
    config, shapes = internvl2(tiny)
    (folder / "config.json").write_text(json.dumps(config))
    random_awq.write_tokenizer(folder, config["llm_config"]["vocab_size"])
    filling = memoryview((0.02 * torch.randn(1 << 23)).bfloat16().view(torch.uint8).numpy())
    names = sorted(shapes)
    with ThreadPoolExecutor(SHARDS) as pool:
        paths = [folder / f"model-{shard + 1:05}-of-{SHARDS:05}.safetensors" for shard in range(SHARDS)]
        parts = [{name: shapes[name] for name in names[shard::SHARDS]} for shard in range(SHARDS)]
        list(pool.map(write_shard, paths, parts, [filling] * SHARDS))


@dataclasses.dataclass(order=True)
class Start:
    seconds: float
    phases: list[float]
    own_bytes: int
    resident_bytes: int


def own_bytes(process: int, on_gpu: bool) -> int:
    """A GPU's pinned memory counts as shared. So do files in /dev/shm, which only the CPU maps."""
    status = Path(f"/proc/{process}/status").read_text()
    kilobytes = {name: int(size) for name, size in re.findall(r"(\w+):\s+(\d+) kB", status)}
    return 1024 * (kilobytes.get("RssAnon", kilobytes.get("VmRSS", 0)) + on_gpu * kilobytes.get("RssShmem", 0))


def start(folder: Path, settings: dict[str, Any]) -> Start:
    # An installed package has its bytecode, even where its own folder is read-only.
    bytecode = {"PYTHONPYCACHEPREFIX": f"{tempfile.gettempdir()}/tailrace-bytecode-{os.getuid()}"}
    environment = bytecode | os.environ | {"PYTHONDONTWRITEBYTECODE": "", "TAILRACE_SPECULATION": "off"}
    command = [sys.executable, "-c", CHILD, str(folder), json.dumps(settings)]
    began, peak = time.perf_counter(), 0
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as child:
        assert child.stdout
        while not select.select([child.stdout], [], [], 0.02)[0]:
            peak = max(peak, own_bytes(child.pid, settings["device"] != "cpu"))
        seconds, phases = time.perf_counter() - began, child.stdout.readline()
        usage = os.wait4(child.pid, 0)[2]
    if not phases:
        sys.exit(f"{folder} gave no token")
    return Start(seconds, json.loads(phases), peak, 1024 * usage.ru_maxrss)


def weight_files(folder: Path) -> list[Path]:
    return sorted([*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")])


def evict(folder: Path) -> None:
    for path in weight_files(folder):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def plain_read(folder: Path) -> float:
    began, buffer = time.perf_counter(), bytearray(8 << 20)
    for path in weight_files(folder):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
    return time.perf_counter() - began


def report(title: str, run: Start, remark: str = "") -> None:
    phases = " + ".join(f"{seconds:.2f}" for seconds in run.phases)
    memory = f"{run.own_bytes / 1e9:.2f} GB | {run.resident_bytes / 1e9:.2f} GB"
    print(f"| {title} | {run.seconds:.2f} s | {phases} | {memory} | {remark} |", flush=True)


def measure(name: str, folder: Path, settings: dict[str, Any], cold: bool) -> None:
    title = f"{name}, {sum(path.stat().st_size for path in weight_files(folder)) / 1e9:.1f} GB"
    start(folder, settings)
    report(f"{title}, cached", statistics.median_low(start(folder, settings) for _ in range(3)))
    if not cold:
        return
    cached_read = plain_read(folder)
    evict(folder)
    cold_read = plain_read(folder)
    evict(folder)
    run = start(folder, settings)
    factor, allowance = (1.3, 1.5) if settings["device"] == "cpu" else (1.15, 2)
    remark = f"plain read {cold_read:.2f} s, cached {cached_read:.2f} s; "
    remark += f"{factor} x {cold_read:.2f} + {allowance} = {factor * cold_read + allowance:.2f} s"
    report(f"{title}, cold", run, remark)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--folder", type=Path, help="on the disk to time; default: the temporary folder")
    parser.add_argument("--large-folder", type=Path, help="with room for 51 GB; default: --folder")
    parser.add_argument("--model", type=Path, help="time this checkpoint instead")
    parser.add_argument("--tiny", action="store_true", help="try the script itself, on every model cut down")
    arguments = parser.parse_args()
    settings = {"device": arguments.device, "session_len": 8192}
    names = ["internlm2-7b awq", "internvl2-26b"] if arguments.device == "cuda" or arguments.tiny else []
    names += ["internlm2-1.8b fp16"] * (arguments.device == "cpu")
    print("| Model | First token | Import + load + run | Own memory | Resident | |\n|---|---|---|---|---|---|")
    if arguments.model:
        measure(arguments.model.name, arguments.model, {"device": arguments.device}, cold=True)
        return
    for name in names:
        large = name == "internvl2-26b"
        with tempfile.TemporaryDirectory(dir=(large and arguments.large_folder) or arguments.folder) as folder:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as writer:
                writer.submit(write, Path(folder), name, arguments.tiny).result()
            ranks = {"tp": 2, "devices": [0, 0]} if large else {}
            measure(name + ", two ranks" * large, Path(folder), settings | ranks, cold=not large)


if __name__ == "__main__":
    main()
