"""What HTTP costs: two workloads through the pipeline, then through a real server with streaming clients.

`mix` has 256 clients. The clients are those of `tailrace bench serve`, in this process; the server has its own.

    serving.py [FOLDER]

FOLDER is a checkpoint from random_awq.py. Without one, the 7B in AWQ is written to a temporary folder.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import tailrace
import workloads
from tailrace.cli.load_generator import Target, Task, measure

NAMES = ("decode_1x64", "mix")
CLIENTS = 256
SETTINGS = {"session_len": 4096, "max_batch_size": CLIENTS, "enable_prefix_caching": False}


def through_pipeline(folder: str) -> dict[str, float]:
    """The model is freed on return, with the last reference to it."""
    found = workloads.workloads(workloads.pipeline_engine("tailrace", folder, SETTINGS, {}))
    return {name: found[name]() for name in NAMES}


def through_server(folder: str) -> dict[str, float]:
    config = tailrace.TurbomindEngineConfig(**SETTINGS)
    with tailrace.serve(folder, backend_config=config, server_port=0) as client:
        target = Target(client.api_server_url)

        def generate(prompts: list[str], lengths: list[int]) -> list[tuple[int, int]]:
            figures, errors = measure(target, list(map(Task, prompts, lengths)), CLIENTS)
            inputs = [prompt.count(" ") + 1 for prompt in prompts]
            if (figures["input_tokens"], figures["output_tokens"]) != (sum(inputs), sum(lengths)):
                raise RuntimeError(f"tokens are missing: {figures}, {errors[:1]}")
            if len(prompts) > 1:
                for name in ("first_token_ms", "inter_token_ms"):
                    print(f"mix {name}: p50 {figures[name]['p50']:.1f}, p99 {figures[name]['p99']:.1f}")
            return list(zip(inputs, lengths, strict=True))

        found = workloads.workloads(generate)
        return {name: found[name]() for name in NAMES}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?")
    given = parser.parse_args().folder
    os.environ["TAILRACE_SPECULATION"] = "off"  # For the server's process too.
    with tempfile.TemporaryDirectory() as scratch:
        if given is None:
            subprocess.run([sys.executable, Path(__file__).with_name("random_awq.py"), scratch], check=True)
        piped, served = through_pipeline(given or scratch), through_server(given or scratch)
    print(f"{'tokens/s':<14}{'pipeline':>10}{'server':>10}{'ratio':>8}")
    for name in NAMES:
        print(f"{name:<14}{piped[name]:>10,.0f}{served[name]:>10,.0f}{served[name] / piped[name]:>8.1%}")


if __name__ == "__main__":
    main()
