"""A file that was copied from a README or a chat often keeps its Markdown code fence."""

import re

_OPENING = re.compile(r"\s*```[\w+-]*[ \t]*\n")


def unfenced(text: str) -> tuple[str, int]:
    """What is inside a fence around the whole text, and the count of lines before that."""
    if (opening := _OPENING.match(text)) and (inside := text[opening.end() :].rstrip()).endswith("\n```"):
        return inside.removesuffix("```"), opening[0].count("\n")
    return text, 0
