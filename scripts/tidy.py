"""tidy.py BUILD_FOLDER FILE... runs clang-tidy on the .cpp files among those, and so on the headers that they include.

It takes the build's unity batches in place of their files. A batch takes seconds, so a pass is remembered under a hash
of all that it depends on, in any checkout.
"""

import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# Older releases search the system's headers too, which takes three times as long.
TIDY = "clang-tidy-22"
# The build's -Werror is meant for its own compiler's warnings.
FLAGS = ("--quiet", "--config-file=.clang-tidy", "--extra-arg=-Wno-error")
PASSES = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tailrace", "clang-tidy")


@functools.cache
def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes().replace(bytes(Path.cwd()), b".")).hexdigest()


def fingerprint(entry: dict[str, str], version: str) -> str | None:
    words = shlex.split(entry["command"])
    output = words.index("-o")
    del words[output : output + 2]
    rule = subprocess.run([*words, "-M"], cwd=entry["directory"], capture_output=True, text=True)
    if rule.returncode:
        return None
    read = [Path(entry["directory"], name) for name in shlex.split(rule.stdout.replace("\\\n", " "))[1:]]
    command = shlex.join(words).replace(str(Path.cwd()), ".")
    digests = map(digest, [Path(".clang-tidy"), *read])
    return hashlib.sha256(" ".join([version, *FLAGS, command, *digests]).encode()).hexdigest()


def in_batches(files: list[Path], compiled: list[Path]) -> list[Path]:
    batches = [path for path in compiled if path.parent.name == "Unity"]
    batch_of = {Path(name): batch for batch in batches for name in re.findall(r'#include "(.*)"', batch.read_text())}
    return list(dict.fromkeys(batch_of.get(file, file) for file in files))


def main(build: str, names: list[str]) -> int:
    entries = {Path(entry["file"]): entry for entry in json.loads(Path(build, "compile_commands.json").read_bytes())}
    version = subprocess.check_output([TIDY, "--version"], text=True).splitlines()[0]
    PASSES.mkdir(parents=True, exist_ok=True)

    def check(file: Path) -> str:
        # For a file that this build leaves out, clang-tidy borrows a neighbour's flags.
        entry = entries.get(file)
        key = entry and fingerprint(entry, version)
        if key and (PASSES / key).exists():
            return "unchanged"
        result = subprocess.run([TIDY, *FLAGS, "-p", build, file], capture_output=True, text=True)
        if result.returncode:
            print(result.stdout, result.stderr, sep="", flush=True)
            return "with findings"
        if key:
            (PASSES / key).touch()
        return "clean"

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        files = [Path(name).resolve() for name in names if name.endswith(".cpp")]
        outcomes = list(pool.map(check, in_batches(files, list(entries))))
    print("clang-tidy's batches:", ", ".join(f"{outcomes.count(kind)} {kind}" for kind in sorted(set(outcomes))))
    return int("with findings" in outcomes)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))
