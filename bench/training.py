"""Times what a trainer does between rollouts on a GPU: sleep, wake and an update from tensors on that GPU.

FOLDER is a 16-bit checkpoint from random_awq.py. Each figure is a median of five rounds, after a first that pins the
host's memory. "Back to serving" also counts eight tokens for each of 16 prompts, and so the CUDA graphs that they need.

    training.py FOLDER
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file

import tailrace


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    tensors = {
        name: values.bfloat16()
        for file in folder.glob("*.safetensors")
        for name, values in load_file(file, "cuda").items()
    }
    torch.cuda.empty_cache()
    free_without_us = torch.cuda.mem_get_info()[0]
    pipe = tailrace.pipeline(folder, tailrace.TurbomindEngineConfig(dtype="bfloat16"))
    config = tailrace.GenerationConfig(max_new_tokens=8, ignore_eos=True)

    def serve() -> None:
        pipe([f"w{index} w7" for index in range(3, 19)], config, do_preprocess=False)

    def one_round() -> dict[str, float]:
        figures = {"sleep_s": seconds(pipe.sleep)}
        # The CUDA context is PyTorch's too, so it is not counted.
        figures["asleep_gb"] = (free_without_us - torch.cuda.mem_get_info()[0]) / 1e9
        figures["wake_s"] = seconds(pipe.wakeup)
        figures["wake_back_to_serving_s"] = figures["wake_s"] + seconds(serve)
        figures["update_s"] = seconds(lambda: pipe.update_weights(tensors))
        figures["update_back_to_serving_s"] = figures["update_s"] + seconds(serve)
        return figures | {"serving_alone_s": seconds(serve)}

    first, *rounds = (one_round() for _ in range(6))
    medians = {name: round(statistics.median(each[name] for each in rounds), 3) for name in first}
    print(json.dumps({"gpu": torch.cuda.get_device_name(), "first_sleep_s": round(first["sleep_s"], 2)} | medians))


if __name__ == "__main__":
    main()
