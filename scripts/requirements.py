"""Prints requirements from pyproject.toml, one a line, so that they can be installed while the package builds.

The arguments are `build`, `toolchain` (what this machine lacks of CMake, Ninja and nvcc), `run` and names of extras.
"""

import sys
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def requirements(group: str) -> list[str]:
    if group == "toolchain":
        import build_backend

        return build_backend.get_requires_for_build_editable()
    file = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))
    project = file["project"]
    groups: dict[str, list[str]] = {"build": file["build-system"]["requires"], "run": project["dependencies"]}
    groups |= project["optional-dependencies"]
    if group not in groups:
        sys.exit(f"There is no extra named {group}. The extras are {', '.join(project['optional-dependencies'])}.")
    return groups[group]


if __name__ == "__main__":
    print(*(line for group in sys.argv[1:] for line in requirements(group)), sep="\n")
