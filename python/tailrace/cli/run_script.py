"""`tailrace run`: a script in which `lmdeploy` means Tailrace, though LMDeploy itself stays installed."""

import os
import sys
from pathlib import Path
from typing import NoReturn

from tailrace._core import InvalidArgumentError

SUMMARY = "run SCRIPT.py, -m MODULE or a command with `lmdeploy` meaning Tailrace, even beside the real one"


def main(words: list[str]) -> NoReturn:
    """The script takes this process's place, so its status and signals are its own. Its children inherit the choice."""
    shadow = str(Path(__file__).parents[1] / "_shadow")
    path = os.pathsep.join(filter(None, [shadow, os.environ.get("PYTHONPATH")]))
    command = [sys.executable, *words] if words[0].endswith(".py") or words[0].startswith("-") else words
    try:
        os.execvpe(command[0], command, os.environ | {"PYTHONPATH": path})
    except (OSError, ValueError) as error:
        raise InvalidArgumentError(f"{words[0]} cannot be run: {error}; name a .py file or a command") from None
