"""A checkpoint's own MTP head gives its reference's logits and drafts, and is used only when it should be."""

import copy
import functools
import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from support.draft_traces import KL_LIMIT, accepted_counts, assert_match, compare, replay
from support.hybrid_checkpoints import TINY, Mtp, experts, hybrid_model, save_hybrid
from support.matching import open_engine, random_prompts
from support.quantized_models import Fp8
from support.saved_models import AWKWARD
from tailrace import CheckpointError, InvalidArgumentError, SpeculativeConfig, _core

VOCABULARY = AWKWARD["vocab_size"]
PAGE = 64
DRAFTS = 3
CASES = {
    "dense": ("qwen3_5_text", {"head_dim": 256, "tie_word_embeddings": True}, {"body": "model.language_model."}),
    "fused": ("qwen3_5_moe_text", experts(5, 2), {"fused": True}),
    "next": ("qwen3_next", experts(5, 2), {}),
    "fp8": ("qwen3_5_moe_text", experts(5, 2), {"scheme": Fp8("fp8", "block")}),
    "tiny": ("qwen3_5_text", TINY, {}),
}
EXACT = {"round_drafter": False, "fixed_drafts": True, "lookup_overrules": False, "num_threads": 1}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(name):
        """The folder, the head, and a text whose rounds accept none of its drafts, then all, one, two and none."""
        family, fields, layout = CASES[name]
        model = hybrid_model(family, **fields)
        head = Mtp(model, **fields)
        folder = save_hybrid(model, tmp_path_factory.mktemp(name), mtp=head, **layout)
        [tokens] = random_prompts([PAGE - 2], VOCABULARY)
        for accepted in (0, DRAFTS, 1, 2, 0):
            drafts = head.propose(tokens, DRAFTS).drafts
            tokens = [*tokens, *drafts[:accepted], (drafts[accepted % DRAFTS] + 1) % VOCABULARY]
        return folder, head, (tokens[: PAGE - 3], tokens[PAGE - 3 :])

    return save


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("dense", {}),
        ("fused", {}),
        ("next", {"speculative_method": "qwen3_5_mtp"}),
        ("dense", {"max_prefill_token_num": 23}),
        ("fused", {"devices": [0, 0]}),
    ],
    ids=str,
)
def test_logits_and_drafts_are_the_references(name, settings, device, saved):
    folder, head, text = saved(name)
    with open_engine(folder, device, **EXACT | settings) as engine:
        assert engine.info.speculation == "MTP and look-up"
        traces = replay(engine, text, (text[0][:1], text[0][1:4]))
    assert_match(head, traces)
    assert {0, 1, DRAFTS} <= set(accepted_counts(*traces[0]))
    assert {len(drafts) for _, drafts in traces[0][1].proposals} == {DRAFTS}


def test_a_head_in_fp8(device, saved):
    folder, head, text = saved("fp8")
    with open_engine(folder, device, **EXACT) as engine:
        [trace] = replay(engine, text)
    assert compare(head, *trace)[0].mean() < 50 * KL_LIMIT


def test_a_prefix_hit_serves_the_head(device, saved):
    folder, head, _ = saved("dense")
    [tokens] = random_prompts([PAGE + 30], VOCABULARY)
    with open_engine(folder, device, enable_prefix_caching=True, cache_max_entry_count=64, **EXACT) as engine:
        traces = [replay(engine, (tokens[:-3], tokens[-3:]))[0] for _ in range(2)]
    assert traces[1][1].cached_tokens > 0
    assert_match(head, traces)


@pytest.mark.parametrize("norm", ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "body.norm", "target.model.norm"])
def test_a_wrong_norm_would_break_the_match(norm, saved):
    folder, head, text = saved("tiny")
    with open_engine(folder, **EXACT) as engine:
        traces = replay(engine, text)
    assert_match(head, traces)
    wrong = copy.deepcopy(head)
    wrong.get_submodule(norm).weight.zero_()
    with pytest.raises(AssertionError, match="mean KL"):
        assert_match(wrong, traces)


@pytest.mark.parametrize("name", ["dense", "fused"])
def test_it_is_rounded_to_4_bits_and_makes_the_users_count(name, device, saved):
    folder, head, text = saved(name)
    with open_engine(folder, device, num_speculative_tokens=2, **EXACT | {"round_drafter": True}) as engine:
        [trace] = replay(engine, text)
    assert {len(drafts) for _, drafts in trace[1].proposals} == {2}
    assert 10 * KL_LIMIT < compare(head, *trace)[0].mean() < 1


def inspect(folder, **settings):
    options = _core.EngineOptions()
    for name, value in {"device": "cpu", **settings}.items():
        setattr(options, name, value)
    found = _core.inspect(str(folder), options, 0)
    assert found.problems == []
    return found.speculation, [note for note in found.notes if "mtp" in note.lower()]


def without(prefix, folder, destination):
    shutil.copytree(folder, destination, dirs_exist_ok=True)
    tensors = load_file(folder / "model.safetensors")
    kept = {name: values for name, values in tensors.items() if not name.startswith(prefix)}
    save_file(kept, destination / "model.safetensors")
    return destination


def test_it_is_left_out_silently_when_it_is_not_wanted(saved, monkeypatch):
    folder = saved("tiny")[0]
    assert inspect(folder) == ("MTP and look-up", [])
    assert inspect(folder, speculative_method="lookup") == ("look-up", [])
    assert inspect(folder, speculative_method="none") == ("", [])
    monkeypatch.setenv("TAILRACE_SPECULATION", "off")
    assert inspect(folder) == ("", [])


def test_a_config_may_promise_a_head_that_the_tensors_lack(saved, tmp_path):
    folder = without("mtp.", saved("tiny")[0], tmp_path)
    assert inspect(folder) == ("look-up", [])
    with pytest.raises(InvalidArgumentError, match="has no MTP head"):
        open_engine(folder, speculative_method="qwen3_5_mtp").__enter__()


@pytest.mark.parametrize(
    ("missing", "overrides", "complaint"),
    [
        ("mtp.norm", {}, "mtp.norm.weight"),
        ("nothing", {"mtp_num_hidden_layers": 2}, "mtp_num_hidden_layers"),
        ("nothing", {"mtp_use_dedicated_embeddings": True}, "mtp_use_dedicated_embeddings"),
    ],
)
def test_a_head_that_cannot_run_is_an_error_only_if_it_was_asked_for(missing, overrides, complaint, saved, tmp_path):
    folder = without(missing, saved("tiny")[0], tmp_path)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | overrides))
    speculation, [note] = inspect(folder)
    assert speculation == "look-up"
    assert complaint in note
    with pytest.raises(CheckpointError, match=complaint):
        open_engine(folder, speculative_method="qwen3_5_mtp").__enter__()


def test_the_method_takes_no_draft_model(saved):
    with pytest.raises(InvalidArgumentError, match="takes no drafter"):
        SpeculativeConfig("qwen3_5_mtp", "elsewhere")
    with pytest.raises(InvalidArgumentError, match="own MTP head"):
        open_engine(saved("tiny")[0], speculative_method="qwen3_5_mtp", speculative_model="elsewhere").__enter__()
