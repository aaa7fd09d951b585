"""Edits copies of small checkpoints, and compares what the engine makes of them."""

import json
import shutil

import numpy as np
from safetensors.torch import load_file, save_file

from support.matching import open_engine, random_prompts
from support.requests import make_request, run

TINY = {"hidden_size": 64, "intermediate_size": 128, "heads": 2, "kv_heads": 1, "head_dim": 32}
[PROMPT] = random_prompts([24], 500)


def merged(values, changes):
    return values | {
        key: merged(values[key], value) if isinstance(value, dict) and isinstance(values.get(key), dict) else value
        for key, value in changes.items()
    }


def edited(source, folder, fields=None, tensors=None):
    """A copy of a model or an adapter. `fields` merge into its config, and `tensors` maps its tensors to new ones."""
    shutil.copytree(source, folder)
    stem = "adapter_" if (folder / "adapter_config.json").exists() else ""
    config, weights = folder / f"{stem}config.json", f"{stem}model.safetensors"
    config.write_text(json.dumps(merged(json.loads(config.read_text()), fields or {})))
    if tensors:
        changed = tensors(load_file(source / weights))
        save_file({name: values.clone() for name, values in changed.items()}, folder / weights, {"format": "pt"})
    return folder


def logits_of(folder, device="cpu", adapter=None, **settings):
    if adapter:
        settings["adapters"] = {"a": adapter}
    with open_engine(folder, device, **({"num_threads": 1} if device == "cpu" else {}), **settings) as engine:
        request = make_request(PROMPT, max_new_tokens=1, output_logits="all", adapter_name="a" if adapter else "")
        return np.array(run(engine, request)[0].logits)
