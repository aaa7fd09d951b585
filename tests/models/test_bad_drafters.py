"""A drafter that does not fit its target is refused with the cause, and one that fits is counted in the plan."""

import json
import re
from dataclasses import replace

import pytest
import torch

from support.checkpoints import write_checkpoint, write_tensors
from support.drafter_checkpoints import DRAFTERS, TARGET, drafter_config, drafter_tensors, write_drafter
from support.edited_checkpoints import merged
from support.matching import open_engine
from tailrace import _core, cli

LIMITS = ["--session-len", "256", "--max-batch-size", "4", "--cache-max-entry-count", "16"]
KINDS = ["eagle", "eagle3", "eagle3-speculators", "dflash", "dspark"]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("target"), TARGET)


@pytest.fixture
def assert_refused(target):
    def check(method, folder, fragments, error=_core.CheckpointError, model=target, **settings):
        with (
            pytest.raises(error) as refusal,
            open_engine(model, speculative_method=method, speculative_model=str(folder), **settings),
        ):
            pass
        message = str(refusal.value).replace(str(folder) or "FOLDER", "FOLDER")  # Its name holds the test's.
        for fragment in fragments:
            assert fragment in message

    return check


def write_edited(folder, name, fields=None, tensors=None):
    """`fields` merge into the config. None removes a tensor."""
    (folder / "config.json").write_text(json.dumps(merged(drafter_config(DRAFTERS[name]), fields or {})))
    changed = drafter_tensors(DRAFTERS[name]) | (tensors or {})
    write_tensors(folder, {key: values for key, values in changed.items() if values is not None}, shards=1)
    return folder


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize(
    ("other", "fragments"),
    [({"hidden_size": 128}, ["hidden_size", "128", "256"]), ({"vocabulary": 600}, ["vocab_size", "600", "515"])],
    ids=["hidden size", "vocabulary"],
)
def test_another_models_drafter(assert_refused, tmp_path, name, other, fragments):
    write_drafter(tmp_path, DRAFTERS[name], replace(TARGET, **other))
    assert_refused(DRAFTERS[name].method, tmp_path, ["FOLDER", *fragments])


@pytest.mark.parametrize(
    ("name", "fields", "fragments"),
    [
        ("dflash", {"num_target_layers": 36}, ["num_target_layers", "36", "8"]),
        ("dspark", {"num_target_layers": 7}, ["num_target_layers", "7", "8"]),
        ("dflash", {"dflash_config": {"target_layer_ids": [1, 3, 8]}}, ["target_layer_ids", "8 layers"]),
        ("dspark", {"target_layer_ids": [1, -3, 6]}, ["target_layer_ids"]),
        ("dflash-speculators", {"aux_hidden_state_layer_ids": [1, 9]}, ["aux_hidden_state_layer_ids", "8 layers"]),
        ("eagle3-speculators", {"eagle_aux_hidden_state_layer_ids": [2, 16, 29]}, ["eagle_aux_hidden", "8 layers"]),
        ("dflash", {"dflash_config": {"target_layer_ids": [1, 3]}}, ["fc.weight", "768", "512"]),
        ("eagle3", {"target_hidden_size": 512}, ["target_hidden_size", "512", "256"]),
        ("dflash", {"dflash_config": {"mask_token_id": 515}}, ["mask_token_id", "515", "514"]),
        ("dspark", {"mask_token_id": -1}, ["mask_token_id", "-1"]),
        ("dflash-speculators", {"mask_token_id": None}, ["mask_token_id"]),
        ("eagle3", {"draft_vocab_size": 300}, ["300", "200"]),
        ("dspark", {"markov_head_type": "rnn"}, ["markov_head_type", "rnn"]),
        ("dflash2", {"dflash_config": {"conv_group_size": 24}}, ["conv_group_size", "24"]),
    ],
    ids=str,
)
def test_a_field_that_does_not_fit(assert_refused, tmp_path, name, fields, fragments):
    assert_refused(DRAFTERS[name].method, write_edited(tmp_path, name, fields), ["FOLDER", *fragments])


def test_a_target_too_shallow_for_the_usual_taps(assert_refused, tmp_path):
    shallow = write_checkpoint(tmp_path / "target", replace(TARGET, layers=2))
    assert_refused("eagle3", write_drafter(tmp_path / "drafter", DRAFTERS["eagle3"]), ["2 layers"], model=shallow)


@pytest.mark.parametrize("name", ["eagle3", "dflash-speculators"])
@pytest.mark.parametrize("token", [-1, TARGET.vocabulary, 2**32 + 5])
def test_d2t_beyond_the_vocabulary(assert_refused, tmp_path, name, token):
    offsets = torch.zeros(DRAFTERS[name].draft_vocabulary, dtype=torch.int64)
    offsets[150] = token - 150
    write_edited(tmp_path, name, tensors={"d2t": offsets})
    assert_refused(DRAFTERS[name].method, tmp_path, ["d2t", str(token - 150), "514"])


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("eagle", "layers.0.mlp.up_proj.weight"),
        ("eagle3", "d2t"),
        ("eagle3", "lm_head.weight"),
        ("eagle3", "midlayer.hidden_norm.weight"),
        ("eagle3-norm-before-fc", "input_norm.weight"),
        ("eagle3.1", "fc_norm.3.weight"),
        ("dflash", "fc.weight"),
        ("dflash", "layers.1.self_attn.k_norm.weight"),
        ("dspark", "markov_head.markov_w2.weight"),
        ("dflash2", "layers.1.mlp_conv.base_kernel"),
        ("dflash2", "candidate_selector.successor_codebook"),
    ],
)
def test_a_missing_tensor(assert_refused, tmp_path, name, tensor):
    assert_refused(DRAFTERS[name].method, write_edited(tmp_path, name, tensors={tensor: None}), [tensor])


@pytest.mark.parametrize(
    ("name", "method"),
    [("eagle", "eagle3"), ("eagle3", "eagle"), ("eagle3", "dflash"), ("dflash", "eagle3"), ("dspark", "eagle")],
)
def test_the_wrong_method_is_told_the_right_one(assert_refused, tmp_path, name, method):
    write_drafter(tmp_path, DRAFTERS[name])
    assert_refused(method, tmp_path, [f"'{method}'", f"'{name}'"], _core.InvalidArgumentError)


@pytest.mark.parametrize("method", ["eagle", "eagle3", "dflash", "dspark"])
def test_an_ordinary_model_is_no_drafter(assert_refused, target, method):
    assert_refused(method, target, ["FOLDER", "ordinary model"])


@pytest.mark.parametrize("name", KINDS)
def test_a_drafter_is_no_model(tmp_path, name):
    write_drafter(tmp_path, DRAFTERS[name])
    with pytest.raises(_core.CheckpointError, match=r"holds a drafter.*--speculative-draft-model"):
        open_engine(tmp_path).__enter__()


def test_a_missing_drafter(assert_refused, tmp_path):
    assert_refused("dflash", "", ["'dflash' needs a draft model"], _core.InvalidArgumentError)
    assert_refused("dflash", tmp_path / "absent", ["FOLDER", "does not exist"])
    assert_refused("dflash", tmp_path, ["FOLDER", "config.json"])
    (write_drafter(tmp_path, DRAFTERS["dflash"]) / "model.safetensors").unlink()
    assert_refused("dflash", tmp_path, ["FOLDER", "safetensors"])


@pytest.mark.parametrize(
    ("name", "setting", "value", "most"),
    [
        ("dflash", "num_speculative_tokens", 8, 7),
        ("dflash", "dflash_block_size", 9, 8),
        ("dspark", "num_speculative_tokens", 8, 7),
        ("eagle3", "num_speculative_tokens", 1000, 15),
    ],
)
def test_too_many_drafts(assert_refused, tmp_path, name, setting, value, most):
    write_drafter(tmp_path, DRAFTERS[name])
    fragments = [setting, str(value), str(most)]
    assert_refused(name, tmp_path, fragments, _core.InvalidArgumentError, **{setting: value})


def inspect(capsys, target, method, folder=None):
    flags = ["--speculative-algorithm", method, *(["--speculative-draft-model", str(folder)] if folder else [])]
    status = cli._main("tailrace", ["inspect", str(target), "--device", "cpu", *LIMITS, *flags])
    return status, capsys.readouterr().out


@pytest.mark.parametrize("name", ["eagle3", "dflash"])
def test_inspect_counts_the_drafter(capsys, target, tmp_path, name):
    write_drafter(tmp_path, DRAFTERS[name])
    with open_engine(target, speculative_method="none") as engine:
        [plain_weights], plain_cache = engine.info.rank_weight_bytes, engine.info.cache_bytes
    with open_engine(target, speculative_method=name, speculative_model=str(tmp_path)) as engine:
        [weights], cache = engine.info.rank_weight_bytes, engine.info.cache_bytes
    parameters = sum(values.numel() for values in drafter_tensors(DRAFTERS[name]).values())
    assert parameters / 2 < weights - plain_weights < parameters
    kv_heads = TARGET.layers * TARGET.kv_heads
    assert cache / plain_cache - 1 == pytest.approx(
        DRAFTERS[name].layers * DRAFTERS[name].kv_heads / kv_heads, rel=0.01
    )

    status, text = inspect(capsys, target, name, tmp_path)
    assert status == 0
    assert re.findall(r"weights (\S+) MB", text) == [f"{weights / 1e6:.1f}"]
    assert f"the drafter is {(weights - plain_weights) / 1e6:.1f} MB" in text
    assert f"{cache / 1e6:.1f} MB" in text
    assert "drafter" not in inspect(capsys, target, "none")[1]


def test_inspect_names_a_misfit(capsys, target, tmp_path):
    status, text = inspect(capsys, target, "dflash", write_edited(tmp_path, "dflash", {"num_target_layers": 36}))
    [problem] = (line for line in text.splitlines() if line.startswith("- "))
    assert status == 1
    assert "num_target_layers" in problem
