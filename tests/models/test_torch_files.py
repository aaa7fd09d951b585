"""Weights that torch.save wrote give the same logits as safetensors, and nothing in them is ever run."""

import collections
import json
import pickle
import zipfile

import numpy as np
import pytest
import torch

from support.checkpoints import Recipe, checkpoint_tensors, write_checkpoint
from support.matching import generate, open_engine
from tailrace import _core

SMALL = {"hidden_size": 128, "intermediate_size": 256, "heads": 2, "kv_heads": 1}
DENSE = Recipe(biased=True, **SMALL)
FILE = "pytorch_model.bin"
INDEX = "pytorch_model.bin.index.json"
NORM = "model.norm.weight"


def logits_of(folder):
    with open_engine(folder) as engine:
        return generate(engine, [[5, 6, 7]])[0].logits


class Model:
    """A folder without its weights, and the logits that they gave as safetensors."""

    def __init__(self, folder, recipe):
        self.folder = write_checkpoint(folder, recipe)
        self.file = folder / FILE
        self.tensors = checkpoint_tensors(recipe)
        self.logits = logits_of(folder)
        self.safetensors = (folder / "model.safetensors").read_bytes()
        (folder / "model.safetensors").unlink()

    def check(self):
        np.testing.assert_array_equal(logits_of(self.folder), self.logits)

    def refusal(self):
        with pytest.raises(_core.CheckpointError) as refused:
            logits_of(self.folder)
        return str(refused.value)

    def save_shards(self):
        files = [f"pytorch_model-0000{shard}-of-00003.bin" for shard in (1, 2, 3)]
        weight_map = {name: files[place % 3] for place, name in enumerate(self.tensors)}
        for file in files:
            torch.save(
                {name: self.tensors[name] for name in weight_map if weight_map[name] == file}, self.folder / file
            )
        (self.folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
        return [self.folder / file for file in files]

    def save_with_zipfile(self, change=lambda entries: entries, start=0, **options):
        torch.save(self.tensors, self.file)
        with zipfile.ZipFile(self.file) as archive:
            entries = change({name: archive.read(name) for name in archive.namelist()})
        with self.file.open("wb") as file, zipfile.ZipFile(file, "w", **options) as archive:
            archive.comment = b"saved again"
            archive.writestr("pytorch_model/first", b"")
            archive.start_dir += start
            for name, content in entries.items():
                with archive.open(name, "w", force_zip64=start > 0) as entry:
                    entry.write(content)


@pytest.fixture
def model(tmp_path):
    return Model(tmp_path, DENSE)


def transposed(tensor):
    return tensor.t().contiguous().t()


def spaced(tensor):
    wide = torch.zeros([2 * size + 1 for size in tensor.shape], dtype=tensor.dtype)
    return wide[(slice(1, None, 2),) * tensor.dim()].copy_(tensor)


def with_attribute(tensor):
    tensor.note = {"scale": 0.5, "tags": ["a", "b", None, -70000]}
    return tensor


@pytest.mark.parametrize("store", [torch.clone, transposed, spaced])
@pytest.mark.parametrize(
    "recipe",
    [
        Recipe("internlm2", group_size=64, **SMALL),
        Recipe("qwen2", "bfloat16", **SMALL),
        Recipe(dtype="float32", **SMALL),
    ],
    ids=["awq", "bfloat16", "float32"],
)
def test_types_and_strides(recipe, store, tmp_path):
    model = Model(tmp_path, recipe)
    torch.save({name: store(tensor) for name, tensor in model.tensors.items()}, model.file)
    model.check()


@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_a_state_dict_in_each_protocol(protocol, model):
    kinds = [torch.clone, torch.nn.Parameter, with_attribute, lambda tensor: with_attribute(torch.nn.Parameter(tensor))]
    state = collections.OrderedDict(
        (name, kinds[place % len(kinds)](tensor)) for place, (name, tensor) in enumerate(model.tensors.items())
    )
    state._metadata = torch.nn.Sequential(torch.nn.Linear(1, 1)).state_dict()._metadata
    torch.save(state, model.file, pickle_protocol=protocol)
    model.check()


def test_tensors_that_share_one_storage(model):
    flat = torch.cat([tensor.flatten() for tensor in model.tensors.values()])
    parts = flat.split([tensor.numel() for tensor in model.tensors.values()])
    torch.save(
        {name: part.view_as(model.tensors[name]) for name, part in zip(model.tensors, parts, strict=True)}, model.file
    )
    model.check()


def test_a_tied_head_is_saved_as_a_second_name(tmp_path):
    model = Model(tmp_path, Recipe(tied=True, **SMALL))
    torch.save(model.tensors | {"lm_head.weight": model.tensors["model.embed_tokens.weight"]}, model.file)
    model.check()


def test_shards(model):
    shards = model.save_shards()
    torch.save({"rate": 0.1}, model.folder / "training_args.bin")
    model.check()
    shards[1].rename(model.folder / "aside")
    assert f"lacks 1 of the 3 files that {INDEX} lists, starting with {shards[1].name}" in model.refusal()
    (model.folder / INDEX).unlink()
    assert "not one whole set" in model.refusal()
    (model.folder / "aside").rename(shards[1])
    model.check()


def test_zip64_in_a_sparse_file(model):
    model.save_with_zipfile(start=5 << 30)
    assert model.file.stat().st_size > 5 << 30
    model.check()
    model.file.unlink()


def test_safetensors_win_but_their_index_alone_does_not(model):
    torch.save(model.tensors, model.file)
    (model.folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "model-1-of-2.safetensors"}}')
    model.check()
    model.file.write_bytes(b"never opened")
    (model.folder / "model.safetensors").write_bytes(model.safetensors)
    model.check()


@pytest.mark.parametrize(
    ("dtype", "named"),
    [(torch.int64, "LongStorage"), (torch.bool, "BoolStorage"), (torch.float8_e4m3fn, "float8_e4m3fn")],
)
def test_another_type_matters_only_when_it_is_used(dtype, named, model):
    other = model.tensors[NORM].to(dtype)
    torch.save(model.tensors | {"model.layers.0.self_attn.rotary_emb.inv_freq": other}, model.file)
    model.check()
    torch.save(model.tensors | {NORM: other}, model.file)
    assert f"`{NORM}` has type torch.{named}" in model.refusal()


@pytest.mark.parametrize("protocol", [2, 4])
def test_nothing_is_run(protocol, model):
    marker = model.folder / "marker"

    class Writer:
        def __reduce__(self):
            return open, (str(marker), "w")

    torch.save(model.tensors | {NORM: Writer()}, model.file, pickle_protocol=protocol)
    assert "io.open`, and a checkpoint's code is never run" in model.refusal()
    assert not marker.exists()


def saved(wrap, **options):
    return lambda model: torch.save(wrap(model.tensors), model.file, **options)


def rewritten(change):
    def damage(model):
        torch.save(model.tensors, model.file)
        model.file.write_bytes(change(model.file.read_bytes()))

    return damage


def with_entry(name, change):
    """A result of None removes the entry."""

    def edit(entries):
        content = change(entries.pop(f"pytorch_model/{name}"))
        return entries if content is None else entries | {f"pytorch_model/{name}": content}

    return lambda model: model.save_with_zipfile(edit)


@pytest.mark.parametrize(
    ("damage", "fragments"),
    [
        (saved(dict, _use_new_zipfile_serialization=False), ["before version 1.6", "save_pretrained"]),
        (saved(lambda tensors: {"model": tensors}), ["`model` is not a tensor", "state_dict()"]),
        (saved(lambda tensors: list(tensors.values())), ["does not hold a dict"]),
        (saved(lambda _: torch.nn.Linear(1, 1)), ["torch.nn.modules.linear.Linear", "save_pretrained"]),
        (saved(lambda tensors: tensors | {NORM: tensors[NORM]._neg_view()}), [NORM, "negated"]),
        (rewritten(lambda data: data[:-1000]), ["cut off", "Download it again"]),
        (rewritten(lambda data: data[:2]), ["cut off"]),
        (rewritten(lambda data: data[:5000] + data[6000:]), ["damaged"]),
        (rewritten(lambda _: b""), ["is empty"]),
        (rewritten(lambda _: b"version https://git-lfs.github.com/spec/v1\n"), ["git lfs pull"]),
        (rewritten(lambda _: pickle.dumps({})), ["not a PyTorch checkpoint"]),
        (lambda model: model.file.write_bytes(model.safetensors), ["looks like safetensors"]),
        (lambda model: model.save_with_zipfile(compression=zipfile.ZIP_DEFLATED), ["compressed", "save_pretrained"]),
        (with_entry("data.pkl", lambda _: None), ["without data.pkl"]),
        (with_entry("data.pkl", lambda data: data[:-9]), ["pickle ends too soon"]),
        (with_entry("data/1", lambda _: None), ["no entry pytorch_model/data/1"]),
        (with_entry("data/1", lambda data: data[:-2]), ["overruns its storage"]),
        (with_entry("byteorder", lambda _: b"big"), ["big-endian"]),
    ],
)
def test_any_other_file_is_explained(damage, fragments, model):
    damage(model)
    message = model.refusal()
    for fragment in [FILE, *fragments]:
        assert fragment in message


def test_weights_under_another_name_are_pointed_out(model):
    torch.save(model.tensors, model.folder / "weights.pth")
    assert "If weights.pth is the model's state dict, rename it to pytorch_model.bin" in model.refusal()
