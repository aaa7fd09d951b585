"""Reads README.md and docs/: their fenced examples, the commands in those, and their headings."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EARLIER = ROOT / "tests/packaging/earlier"
# The Python and command examples of commit 93efabd's pages, which users may have copied.
EARLIER_PAGES = sorted((EARLIER / "examples").glob("*.md"))
_FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


class Command(NamedTuple):
    words: list[str]
    variables: dict[str, str]
    stdin: str


def blocks(page):
    """Each one's language and text."""
    return _FENCED.findall(page.read_text())


def prose(page):
    return _FENCED.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def commands(script):
    """A line is `[echo TEXT |] [NAME=VALUE...] WORD...`. Flags in brackets count as given."""
    for line in script.replace("\\\n", " ").splitlines():
        words, stdin, variables = shlex.split(re.sub(r"\[(--[^]]*)\]", r"\1", line), comments=True), "", {}
        if words[:1] == ["echo"] and words[2:3] == ["|"]:
            stdin, words = words[1], words[3:]
        while words and (setting := re.fullmatch(r"([A-Z_]+)=(.*)", words[0])):
            variables[setting[1]], words = setting[2], words[1:]
        if words:
            yield Command([words[0].removeprefix(".venv/bin/"), *words[1:]], variables, stdin)
