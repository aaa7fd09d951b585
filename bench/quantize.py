"""Times the quantiser at its defaults, and scores its result beside LMDeploy's default recipe.

Accuracy is the mean KL from the original, with all three models run by transformers in float32; it needs a model in
Llama's layout. Both recipes calibrate on the same text. A MODEL folder that does not exist, given with --random, is
first written as a 7B with random weights.

    quantize.py MODEL [--device cuda] [--free-gb 22] [--group-size 64] [--only time|accuracy] [--text FILE ...]
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import random_awq
from quantized_weights import load_unpacked, quantize_as_lmdeploy
from tailrace._loading.hub import model_folder
from tailrace.lite._job import Settings
from tailrace.lite._own_text import sample_text
from tailrace.lite._running import Hardware, loaded

RUNS, RUN_TOKENS = 4, 512
LICENCES = [Path("/usr/share/common-licenses", name) for name in ("Apache-2.0", "GPL-3", "MPL-2.0", "GFDL-1.3")]


def seconds_to_quantize(model: Path, work_dir: Path, *flags: str) -> float:
    """The whole command, from the launch of Python to the end of its check."""
    command = [sys.executable, "-m", "lmdeploy", "lite", "auto_awq", str(model), "--work-dir", str(work_dir), *flags]
    started = time.perf_counter()
    subprocess.run(command, check=True)
    return time.perf_counter() - started


def held_out_texts(files: list[Path]) -> dict[str, str]:
    if files:
        return {file.name: file.read_text() for file in files}
    from pydoc_data.topics import topics

    if not all(file.exists() for file in LICENCES):
        sys.exit(f"{LICENCES[0].parent} lacks the licences to score on; name other files with --text")
    prose = "\n\n".join(topics[name] for name in sorted(topics))
    return {"technical prose": prose, "licences": "\n\n".join(file.read_text() for file in LICENCES)}


def own_text(folder: Path, device: str) -> list[list[int]]:
    count, length = Settings.calib_samples, Settings.calib_seqlen
    with loaded(folder, Hardware.named(device, None), count, length, language_model_only=True) as runner:
        return sample_text(runner, "calibration", count, length)


@torch.inference_mode()
def mean_kls(folder: Path, result: Path, device: str, group_size: int, texts: dict[str, str]) -> dict[str, list[float]]:
    """For each recipe, a figure for each text."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    batches = []
    for text in texts.values():
        ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
        starts = [run * len(ids) // RUNS for run in range(RUNS)]
        batches.append([ids[None, start : start + RUN_TOKENS].to(device) for start in starts])
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device)
    expected = [[model(run).logits[0].log_softmax(-1) for run in batch] for batch in batches]

    def score() -> list[float]:
        def kl(run: torch.Tensor, wanted: torch.Tensor) -> float:
            return (wanted.exp() * (wanted - model(run).logits[0].log_softmax(-1))).sum(-1).mean().item()

        return [statistics.fmean(map(kl, batch, wanted)) for batch, wanted in zip(batches, expected, strict=True)]

    quantize_as_lmdeploy(model, torch.tensor(own_text(folder, device), device=device), group_size)
    figures = {"LMDeploy's default": score()}
    load_unpacked(model, result)
    return figures | {"Tailrace": score()}


def print_accuracy(figures: dict[str, list[float]], texts: list[str]) -> None:
    print("| " + " | ".join(["Recipe", *texts, "Mean"]) + " |\n" + "|---" * (len(texts) + 2) + "|")
    for name, kls in figures.items():
        print("| " + " | ".join([name, *(f"{kl:.4f}" for kl in (*kls, statistics.fmean(kls)))]) + " |")
    theirs, ours = map(statistics.fmean, figures.values())
    print(f"Tailrace's KL is {ours / theirs:.3f}x that of LMDeploy's default")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a folder or a Hub id")
    parser.add_argument("--random", action="store_true")
    parser.add_argument("--device", choices=("cpu", "cuda"), default=random_awq.DEVICE)
    parser.add_argument("--free-gb", type=float, help="fill the GPU until only so much is free")
    parser.add_argument("--group-size", type=int, default=128)
    parser.add_argument("--work-dir", type=Path, help="keeps the last result, which `--only accuracy` then scores")
    parser.add_argument("--only", choices=("time", "accuracy"))
    parser.add_argument("--text", nargs="+", type=Path, default=[], help="default: Python's manual, and licences")
    arguments = parser.parse_args()
    if arguments.only == "accuracy" and not arguments.work_dir:
        parser.error("--only accuracy needs the --work-dir of an earlier run")
    if arguments.free_gb and arguments.device == "cpu":
        parser.error("--free-gb needs --device cuda")
    if arguments.random and not Path(arguments.model).exists():
        random_awq.write(Path(arguments.model), "internlm2-7b", "fp16")
    folder = model_folder(arguments.model, weights=True)
    texts = {} if arguments.only == "time" else held_out_texts(arguments.text)

    with contextlib.ExitStack() as stack:
        result = arguments.work_dir or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if arguments.only != "accuracy":
            torch.cuda.empty_cache()
            excess = torch.cuda.mem_get_info()[0] - int(arguments.free_gb * 1e9) if arguments.free_gb else 0
            ballast = torch.empty(excess, dtype=torch.uint8, device="cuda") if excess > 0 else None
            flags = "--device", arguments.device, "--w-group-size", str(arguments.group_size), "--overwrite"
            print(f"The command took {seconds_to_quantize(folder, result, *flags):.1f} s", flush=True)
            del ballast
        if texts:
            group_size = json.loads((result / "config.json").read_text())["quantization_config"]["group_size"]
            print_accuracy(mean_kls(folder, result, arguments.device, group_size, texts), list(texts))


if __name__ == "__main__":
    main()
