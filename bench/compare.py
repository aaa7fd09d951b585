"""Times Tailrace and any LMDeploy, one after the other on one GPU, and prints a Markdown table.

LMDeploy is taken from Python's path, and from each folder given to --peer, such as one made by
`pip install --target FOLDER lmdeploy`. A MODEL that does not exist is first written with random weights.

    compare.py MODEL [--peer FOLDER ...] [--kernels sm90 sm80] [--only NAME ...] [--set KEY=JSON ...] [--chart FILE]
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def time_engine(
    engine: str, model: Path, only: list[str], environment: dict[str, str], settings: list[str]
) -> dict[str, float]:
    command = [sys.executable, str(HERE / "workloads.py"), str(model), "--engine", engine]
    command += ["--set", *settings] if settings else []

    def run(names: list[str]) -> dict[str, float]:
        selection = ["--only", *names] if names else []
        result = subprocess.run(command + selection, env=os.environ | environment, capture_output=True, text=True)
        # LMDeploy sometimes aborts at exit, so the printed figures count and the status does not.
        for line in reversed(result.stdout.splitlines()):
            if line.startswith("{"):
                print(engine, line, file=sys.stderr, flush=True)
                return dict(json.loads(line))
        sys.exit(f"{engine} gave no figures:\n{result.stdout[-2000:]}{result.stderr[-2000:]}")

    if not only or "start_s" in only:
        run(["start_s"])  # So that the timed start finds files and bytecode cached.
    return run(only)


def has_real_lmdeploy() -> bool:
    spec = importlib.util.find_spec("lmdeploy")
    return spec is not None and spec.submodule_search_locations is not None


def print_table(columns: dict[str, dict[str, float]], peers: list[str]) -> None:
    ours = next(iter(columns.values()))
    headings = ["Workload", *columns, *(["Against the best peer"] if peers else [])]
    print("| " + " | ".join(headings) + " |\n" + "|---" * len(headings) + "|")
    for name, figure in ours.items():
        is_time = name.endswith("_s")
        cells = [name, *(f"{column[name]:,.{2 if is_time else 0}f}" for column in columns.values())]
        if peers:
            ratios = [columns[peer][name] / figure if is_time else figure / columns[peer][name] for peer in peers]
            cells.append(f"{min(ratios):.2f}x")
        print("| " + " | ".join(cells) + " |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--peer", nargs="+", type=Path, default=[], help="folders that each hold an LMDeploy")
    parser.add_argument("--kernels", nargs="+", default=[""], help="our kernel paths; by default the GPU's best")
    parser.add_argument("--only", nargs="+", default=[], help="the workloads to run")
    parser.add_argument("--set", nargs="+", default=[], help="settings of Tailrace alone")
    parser.add_argument("--chart", type=Path, help="an SVG or PNG file to draw the figures in; needs matplotlib")
    arguments = parser.parse_args()
    if arguments.chart and not importlib.util.find_spec("matplotlib"):
        parser.error("--chart needs matplotlib; install it with pip")
    for folder in arguments.peer:  # Or the peer would fail only after the others' minutes of timing.
        if not (folder / "lmdeploy").is_dir():
            parser.error(f"{folder} holds no LMDeploy; run `pip install --target {folder} lmdeploy`")
    if not arguments.model.exists():
        subprocess.run([sys.executable, HERE / "random_awq.py", arguments.model], check=True)

    peers = {"LMDeploy": {}} if has_real_lmdeploy() else {}
    peers |= {folder.name: {"PYTHONPATH": str(folder)} for folder in arguments.peer}
    columns = {
        f"Tailrace {path}".strip(): time_engine(
            "tailrace", arguments.model, arguments.only, {"TAILRACE_KERNELS": path}, arguments.set
        )
        for path in arguments.kernels
    }
    columns |= {
        name: time_engine("lmdeploy", arguments.model, arguments.only, paths, []) for name, paths in peers.items()
    }
    print_table(columns, list(peers))
    if arguments.chart:
        from chart import draw

        draw(columns, arguments.chart)


if __name__ == "__main__":
    main()
