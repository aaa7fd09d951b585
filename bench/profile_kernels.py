"""Shows where the GPU's time goes in one of workloads.py's workloads, kernel by kernel. It needs PyTorch.

Kernels overlap under dependent launch, so each is charged from the end of the one before it to its own end. "Idle" is
the part of that before it started. With --context 2, a kernel has a line for each pair of kernels that it follows,
which tells a layer's GEMMs apart.

    profile_kernels.py FOLDER WORKLOAD [--context N] [--set KEY=JSON ...] [--sample KEY=JSON ...]
"""

import argparse
import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch.profiler import ProfilerActivity, profile

from workloads import pipeline_engine, read_settings, workloads

LEAST_SHARE = 0.003


class Launch(NamedTuple):
    end: float  # Microseconds.
    start: float
    name: str


def short_name(name: str) -> str:
    return re.sub(r"(\w+|\(anonymous namespace\))::|^void |_kernel|\([^()]*\)$", "", name)[:64]


def trace(work: Callable[[], object]) -> list[Launch]:
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        work()
    events = [event for event in profiler.profiler.kineto_results.events() if event.device_type().name == "CUDA"]
    names = {name: short_name(name) for name in {event.name() for event in events}}
    origin = min(event.start_ns() for event in events)
    return sorted(
        Launch((event.end_ns() - origin) / 1e3, (event.start_ns() - origin) / 1e3, names[event.name()])
        for event in events
    )


def report(launches: Sequence[Launch], context: int = 0) -> None:
    charges: dict[tuple[str, ...], list[tuple[float, float]]] = defaultdict(list)
    for index in range(max(context, 1), len(launches)):
        launch, before = launches[index], launches[index - 1]
        key = tuple(each.name for each in launches[index - context : index + 1])
        charges[key].append((launch.end - before.end, max(launch.start - before.end, 0)))
    whole = launches[-1].end - launches[0].end
    print(f"{whole / 1e3:.2f} ms\n share    count   mean us  idle us  kernel")
    for key, each in charges.items():
        total, idle = map(sum, zip(*each, strict=True))
        if total >= LEAST_SHARE * whole:
            print(f"{total / whole:6.1%} {len(each):8} {total / len(each):9.1f} {idle / len(each):8.1f}  {key[-1]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("workload")
    parser.add_argument("--context", type=int, default=0)
    parser.add_argument("--set", nargs="+", default=[], help="engine settings")
    parser.add_argument("--sample", nargs="+", default=[], help="sampling fields")
    arguments = parser.parse_args()
    os.environ["TAILRACE_SPECULATION"] = "off"
    settings, sampling = read_settings(arguments.set), read_settings(arguments.sample)
    found = workloads(pipeline_engine("tailrace", arguments.folder, settings, sampling), True, [arguments.workload])
    if arguments.workload not in found:
        parser.error(f"there is no workload {arguments.workload}; choose from {', '.join(found)}")
    found[arguments.workload]()
    report(trace(found[arguments.workload]), arguments.context)


if __name__ == "__main__":
    main()
