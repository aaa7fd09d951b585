"""sentence-transformers' list of the steps that make up a model."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from tailrace._options import Rule, list_of
from tailrace.text.files import read_text, reading

MODULES_FILE = "modules.json"
MODEL_SETTINGS_FILE = "config_sentence_transformers.json"
# Its first releases named this file for the family.
BODY_SETTINGS_FILES = tuple(f"sentence_{name}_config.json" for name in ("bert", "roberta", "camembert", "xlm-roberta"))

_MODULE = Rule(
    lambda value: (
        isinstance(value, dict)
        and isinstance(value.get("type"), str)
        and isinstance(value.get("path"), str)
        and re.fullmatch(r"(\w[\w.-]*)?", value["path"]) is not None
    ),
    'an object with a "type" and a "path", which names a folder beside this file',
)


class Module(NamedTuple):
    kind: str  # Such as "Pooling". A class of the checkpoint's own keeps its whole name.
    path: str


def read_modules(folder: Path) -> list[Module]:
    """Empty if the folder has no such list."""
    path = folder / MODULES_FILE
    if not path.is_file():
        return []
    with reading(path):
        entries = json.loads(read_text(path))
        list_of(_MODULE).check("the top level", entries)
    return [Module(re.sub(r"^sentence_transformers\.(\w+\.)*", "", entry["type"]), entry["path"]) for entry in entries]
