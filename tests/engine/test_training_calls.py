"""The pipeline's calls for a trainer, and the example that uses them."""

import asyncio
import re
import runpy
import sys

import pytest
from lmdeploy.utils import serialize_state_dict
from safetensors.torch import load_file

from support.adapters import write_adapter
from support.checkpoints import Recipe, write_checkpoint
from support.manual import ROOT
from support.training import RECIPE, trained_copy
from tailrace import (
    CheckpointError,
    GenerationConfig,
    InvalidArgumentError,
    TailraceError,
    TurbomindEngineConfig,
    pipeline,
)

IDS = list(range(5, 105))
SHORT = GenerationConfig(max_new_tokens=2, ignore_eos=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), Recipe(**RECIPE))


def opened(folder, **settings):
    return pipeline(folder, TurbomindEngineConfig(device="cpu", num_threads=1, **settings))


def test_an_update_takes_a_dict_pairs_or_a_folder(folder, tmp_path):
    trained = trained_copy(folder, tmp_path)
    tensors = {name: each.float().requires_grad_() for name, each in load_file(trained / "model.safetensors").items()}
    with opened(trained) as pipe:
        wanted = pipe.get_ppl(IDS)
    with opened(folder) as pipe:
        first = pipe.get_ppl(IDS)
        assert first != wanted
        for given in (tensors, iter(tensors.items()), str(trained)):
            pipe.update_weights(given)
            assert pipe.get_ppl(IDS) == wanted
            pipe.update_weights(folder)
        for bad in (5, [5], [("a", 1, 2)], {"lm_head.weight": "text"}):
            with pytest.raises(InvalidArgumentError):
                pipe.update_weights(bad)
        assert pipe.get_ppl(IDS) == first


def test_a_pipeline_serves_once_both_parts_are_awake(folder):
    with opened(folder) as pipe:
        before = pipe(IDS, SHORT).token_ids
        pipe.sleep(2)
        pipe.wakeup(["weights"])
        assert pipe.is_sleeping
        assert pipe(IDS, SHORT).error_code == "engine_unavailable"
        pipe.wakeup(["kv_cache"])
        assert not pipe.is_sleeping
        assert pipe(IDS, SHORT).token_ids == before
        assert pipe(IDS, SHORT).cached_tokens == 64
        pipe.reset_prefix_cache()
        assert pipe(IDS, SHORT).cached_tokens == 0
        for call, bad in ((pipe.sleep, 3), (pipe.wakeup, ["cache"]), (pipe.unload_adapter, "")):
            with pytest.raises(InvalidArgumentError):
                call(bad)
    with pytest.raises(TailraceError, match="closed"):
        pipe.wakeup()


def test_an_adapter_comes_and_goes(folder, tmp_path):
    adapter = write_adapter(tmp_path, Recipe(**RECIPE), rank=4)
    with opened(folder, adapters={"a": adapter}) as pipe:
        wanted = pipe.get_ppl(IDS, adapter_name="a")
    with opened(folder) as pipe:
        with pytest.raises(CheckpointError):
            pipe.load_adapter("a", tmp_path / "no such folder")
        pipe.load_adapter("a", adapter)
        assert pipe.get_ppl(IDS, adapter_name="a") == wanted != pipe.get_ppl(IDS)
        pipe.unload_adapter("a")
        assert pipe(IDS, SHORT, adapter_name="a").error_code == "invalid_request"


def test_calls_from_lmdeploy_s_manual(folder):
    with opened(folder) as pipe:
        assert pipe.get_ppl({"input_ids": IDS, "attention_mask": [1] * len(IDS)}) == pipe.get_ppl(IDS)
        for prompts in (IDS[:9], [IDS[:9], IDS[9:20]]):
            assert asyncio.run(pipe.async_batch_infer(prompts, SHORT)) == pipe(prompts, SHORT)
    with pytest.raises(InvalidArgumentError, match="/update_weights"):
        serialize_state_dict({})


def test_the_example_trains_on_logprobs_that_are_the_trainer_s(smollm2, monkeypatch, capsys):
    flags = ["--steps=1", "--prompts=1", "--replies=2", "--test-replies=1"]
    monkeypatch.setattr(sys, "argv", ["policy_gradient.py", str(smollm2), *flags])
    runpy.run_path(str(ROOT / "examples/policy_gradient.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert float(re.search(r"largest (\S+)", printed)[1]) < 0.05
    assert "after: reward" in printed
