"""The pipeline's calls for a trainer, and the example that uses them."""

import asyncio
import re
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from lmdeploy.utils import serialize_state_dict
from safetensors.torch import load_file

from support.adapters import write_adapter
from support.checkpoints import Recipe, write_checkpoint
from support.manual import ROOT
from support.servers import wait_for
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
        with pytest.raises(CheckpointError, match="~nobody-at-all/weights"):
            pipe.update_weights("~nobody-at-all/weights")
        assert pipe.get_ppl(IDS) == first


def test_an_update_takes_arrays_in_any_order_and_numpy_s_booleans(folder, tmp_path):
    tensors = load_file(trained_copy(folder, tmp_path) / "model.safetensors")
    with opened(tmp_path) as trained, opened(folder) as pipe:
        pipe.sleep(1.0)
        pipe.update_weights({name: np.asfortranarray(each.numpy()) for name, each in tensors.items()}, np.True_)
        pipe.wakeup()
        assert pipe.get_ppl(IDS) == trained.get_ppl(IDS)


def test_tensors_that_lack_or_lose_their_values_are_refused(folder, caplog):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    tensors = load_file(folder / "model.safetensors")

    def freed():
        for name, each in tensors.items():
            yield name, (gathered := each.clone())
            gathered.untyped_storage().resize_(0)

    def through(buffer, convert):
        for name, each in tensors.items():
            view = buffer[: each.numel()].view(each.shape).copy_(each)
            yield name, convert(view)

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        sharded = distribute_tensor(tensors["lm_head.weight"], init_device_mesh("cpu", (1,)), [Shard(0)])
    finally:
        torch.distributed.destroy_process_group()
    with opened(folder) as pipe:
        first = pipe.get_ppl(IDS)
        for convert in (torch.Tensor.detach, torch.Tensor.numpy):
            with pytest.raises(InvalidArgumentError, match=r"was overwritten .* finished=False"):
                pipe.update_weights(through(torch.empty(10**5), convert))
        for bad in ({"lm_head.weight": sharded}, {"lm_head.weight": tensors["lm_head.weight"].to_sparse()}, freed()):
            with pytest.raises(InvalidArgumentError, match=r"holds no values .* full_tensor"):
                pipe.update_weights(bad)
        pipe.update_weights(iter(()))
        assert "gave no tensor" in caplog.text
        assert pipe.get_ppl(IDS) == first


def test_scoring_that_a_sleep_ends_says_so(folder):
    with opened(folder) as pipe, ThreadPoolExecutor(1) as pool:
        scored = pool.submit(pipe.get_ppl, [IDS * 500] * 8)
        wait_for(lambda: pipe._runner.engine.stats().running)
        pipe.sleep()
        with pytest.raises(TailraceError, match="put to sleep"):
            scored.result()


def test_a_tokenizer_s_padding_is_not_scored(folder):
    short, padding = IDS[:5], [0] * 3
    right = {"input_ids": torch.tensor([short + padding]), "attention_mask": torch.tensor([[1] * 5 + padding])}
    left = {"input_ids": padding + short, "attention_mask": padding + [1] * 5}
    with opened(folder) as pipe:
        assert pipe.get_ppl(right) == pipe.get_ppl(left) == pipe.get_ppl(short)
        assert torch.equal(pipe.get_logits(right), pipe.get_logits(short))
        with pytest.raises(InvalidArgumentError, match="pad on the right"):
            pipe.get_logits(left)
        with pytest.raises(InvalidArgumentError, match="shape of input_ids"):
            pipe.get_ppl(left | {"attention_mask": [1]})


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
