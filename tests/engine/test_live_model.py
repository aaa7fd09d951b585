"""Sleep, new weights and adapters that come and go, each against an engine that was loaded so."""

import copy
import functools
import shutil
import threading
import time

import numpy as np
import psutil
import pytest
import torch

from support.matching import open_engine, random_prompts
from support.requests import last_updates, make_request
from support.saved_gemmas import GEMMA4_MOE, sharp_gemma
from support.saved_models import AWKWARD, save_model, sharp_model
from tailrace import CheckpointError, InvalidArgumentError

MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
MODELS = {
    "dense": lambda: sharp_model("qwen2"),
    "tied": lambda: sharp_model("qwen3", tie_word_embeddings=True),
    "experts": lambda: sharp_model("qwen3_moe", **MOE),
    "mixtral": lambda: sharp_model("mixtral", num_local_experts=4),
    "gemma": lambda: sharp_gemma("gemma4_text", torch.float16, **GEMMA4_MOE),
}
(PROMPT,) = random_prompts([150], AWKWARD["vocab_size"])


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """A model's folder, the model after some training, and that one's folder."""

    @functools.cache
    def of(name):
        model = MODELS[name]()
        trained = copy.deepcopy(model).half()
        generator = torch.Generator().manual_seed(2)
        for values in {values.data_ptr(): values for values in trained.state_dict().values()}.values():
            values.mul_(1 + 0.2 * torch.randn(values.shape, generator=generator))
        first, second = (save_model(each, tmp_path_factory.mktemp(name)) for each in (model, trained))
        return first, trained, second

    return of


def answer(engine, **fields):
    request = make_request(PROMPT, **{"max_new_tokens": 6, "output_logits": "generation"} | fields)
    return last_updates(engine, engine.submit([request]))[0]


def logits(engine, **fields):
    update = answer(engine, **fields)
    assert not update.error_message
    return np.array(update.logits)


def fresh(folder, device, **settings):
    with open_engine(folder, device, **settings) as engine:
        return logits(engine)


def tensors_of(model, device="cpu"):
    return [(name, values.to(device)) for name, values in model.state_dict().items()]


@pytest.mark.parametrize(
    ("name", "tp"), [("dense", 1), ("dense", 3), ("tied", 1), ("experts", 2), ("mixtral", 1), ("gemma", 1)]
)
def test_an_update_gives_the_logits_of_a_fresh_load(name, tp, device, versions):
    first, trained, second = versions(name)
    settings = {"tp": tp, "devices": [0] * tp, "enable_prefix_caching": True}
    with open_engine(first, device, **settings) as engine:
        before = logits(engine)
        engine.live_model.update_weights(tensors_of(trained, device), True)
        after = logits(engine)
        assert not np.array_equal(after, before)
        assert np.array_equal(after, fresh(second, device, **settings))
        engine.live_model.update_weights_from(first, True)
        assert np.array_equal(logits(engine), before)


def test_an_update_in_parts_refuses_requests_until_it_is_finished(device, versions):
    first, trained, second = versions("dense")
    tensors = tensors_of(copy.deepcopy(trained))
    with open_engine(first, device) as engine:
        engine.live_model.update_weights(tensors[::2], False)
        assert "unfinished" in answer(engine).error_message
        engine.live_model.update_weights(tensors[1::2], True)
        for _, values in tensors:
            values.zero_()  # The engine has its own copy.
        assert np.array_equal(logits(engine), fresh(second, device))


def test_a_trainers_float32_parameters_update_a_tied_pair_that_is_stored_twice(device, versions, tmp_path):
    from safetensors.torch import save_file

    first, trained, _ = versions("tied")
    for folder, model in (
        (tmp_path / "old", MODELS["tied"]().half()),
        (tmp_path / "new", copy.deepcopy(trained).float()),
    ):
        folder.mkdir()
        shutil.copy(first / "config.json", folder)
        save_file({name: values.clone() for name, values in tensors_of(model)}, folder / "model.safetensors")
    with open_engine(tmp_path / "old", device) as engine:
        engine.live_model.update_weights(
            [(f"module.{name}", values) for name, values in model.named_parameters()], True
        )
        assert np.array_equal(logits(engine), fresh(tmp_path / "new", device))


NORM = "model.norm.weight"


@pytest.mark.parametrize(
    ("name", "bad", "words"),
    [
        ("dense", ("model.layers.2.mlp.up_proj.weight", torch.zeros(416, 320)), "this model lacks"),
        ("dense", ("model.layers.1.mlp.up_proj.weight", torch.zeros(320, 416)), r"should be \[416, 320\]"),
        ("dense", (NORM, torch.zeros(320)), "given twice"),
        ("dense", ("lm_head.weight", torch.zeros(517, 320, dtype=torch.float64)), "should be float16"),
        ("dense", ("lm_head.weight", torch.zeros(320, 517).T), "not contiguous"),
        ("dense", ("lm_head.weight", "text"), "no array"),
        ("experts", ("model.layers.0.mlp.experts.down_proj", torch.zeros(3, 320, 64)), "not all of that layer's"),
        ("experts", ("model.layers.0.mlp.experts.down_proj", torch.zeros(5, 320, 64)), "this model lacks"),
    ],
)
def test_a_bad_update_changes_nothing(name, bad, words, versions):
    with open_engine(versions(name)[0]) as engine:
        before = logits(engine)
        with pytest.raises(InvalidArgumentError, match=words):
            engine.live_model.update_weights([(NORM, torch.ones(320)), bad], True)
        assert np.array_equal(logits(engine), before)


def test_an_update_waits_for_running_requests(device, versions):
    first, trained, second = versions("dense")
    long = {"max_new_tokens": 100, "output_logits": "generation"}
    with open_engine(first, device) as engine:
        wanted = logits(engine, **long)
        (running,) = engine.submit([make_request(PROMPT, **long)])
        while engine.stats().waiting:
            time.sleep(0.001)
        engine.live_model.update_weights(tensors_of(trained), True)
        assert np.array_equal(last_updates(engine, [running])[0].logits, wanted)
        assert np.array_equal(logits(engine), fresh(second, device))


@pytest.mark.parametrize(("level", "tp"), [(1, 1), (2, 1), (1, 2)])
def test_sleep_aborts_and_refuses_requests_and_waking_restores_all(level, tp, device, versions):
    settings = {"tp": tp, "devices": [0] * tp, "enable_prefix_caching": True, "host_cache_gb": 0.01}
    with open_engine(versions("dense")[0], device, session_len=1000, cache_max_entry_count=32, **settings) as engine:
        live, before = engine.live_model, logits(engine)
        (running,) = engine.submit([make_request(PROMPT, max_new_tokens=800)])
        live.sleep(level)
        assert last_updates(engine, [running])[0].finish_reason == "abort"
        live.wake(weights=True, cache=False)
        assert live.is_sleeping
        assert "asleep" in answer(engine).error_message
        live.wake(weights=False, cache=True)
        assert not live.is_sleeping
        assert np.array_equal(logits(engine), before)
        assert answer(engine).cached_tokens == 128
        live.reset_prefix_cache()
        assert answer(engine).cached_tokens == 0


@pytest.mark.parametrize("name", ["dense", "gemma"])
def test_updated_weights_outlast_level_1_and_must_be_given_again_after_level_2(name, device, versions):
    first, trained, second = versions(name)
    tensors, wanted = tensors_of(trained, device), fresh(second, device)
    with open_engine(first, device) as engine:
        live = engine.live_model
        live.update_weights(tensors, True)
        live.sleep(1)
        live.wake(True, True)
        assert np.array_equal(logits(engine), wanted)
        live.sleep(2)
        live.wake(True, True)
        live.update_weights(tensors[:5], True)
        assert "Give them in an update" in answer(engine).error_message
        live.update_weights(tensors[5:], True)
        assert np.array_equal(logits(engine), wanted)


@pytest.mark.exclusive
def test_a_hundred_rounds_leave_memory_level(device, versions):
    first, trained, _ = versions("dense")
    tensors = tensors_of(trained, device)

    def used():
        on_gpu = -torch.cuda.mem_get_info()[0] if device == "cuda" else 0
        process = psutil.Process()
        return np.array([process.memory_info().rss, on_gpu, 1e6 * process.num_threads(), 1e6 * process.num_fds()])

    with open_engine(first, device) as engine:
        live = engine.live_model
        for turn in range(110):
            if turn == 10:
                before = used()
            live.sleep(1 + turn % 2)
            live.wake(True, True)
            live.update_weights(tensors, True)
            assert not answer(engine, max_new_tokens=2).error_message
        # A copy of the weights takes 3.5 MB.
        assert (used() - before < 12e6).all()


@pytest.fixture(scope="module")
def adapters(versions, tmp_path_factory):
    import peft

    def write(rank, targets):
        torch.manual_seed(rank)
        config = peft.LoraConfig(r=rank, lora_alpha=4 * rank, target_modules=targets, init_lora_weights=False)
        folder = tmp_path_factory.mktemp("adapter")
        peft.get_peft_model(MODELS["dense"](), config).save_pretrained(folder)
        return folder

    return write(8, ["q_proj", "v_proj"]), write(16, "all-linear")


@pytest.mark.parametrize("tp", [1, 2])
def test_adapters_come_and_go_while_requests_run(tp, adapters, device, versions, tmp_path):
    folder = versions("dense")[0]
    settings = {"tp": tp, "devices": [0] * tp, "enable_prefix_caching": True, "batch_invariant": True}
    long = {"max_new_tokens": 100, "output_logits": "generation"}
    with open_engine(folder, device, adapters=dict(zip("ab", adapters, strict=True)), **settings) as engine:
        wanted = {name: logits(engine, adapter_name=name, **long) for name in ("", "a", "b")}
    with open_engine(folder, device, **settings) as engine:
        live = engine.live_model
        (plain,) = engine.submit([make_request(PROMPT, **long)])
        own_copy = shutil.copytree(adapters[0], tmp_path / "a")
        live.load_adapter("x", own_copy)
        (own_copy / "adapter_model.safetensors").write_bytes(b"")
        (old,) = engine.submit([make_request(PROMPT, adapter_name="x", **long)])
        live.load_adapter("x", adapters[1])
        (new,) = engine.submit([make_request(PROMPT, adapter_name="x", **long)])
        with pytest.raises(CheckpointError, match="Cannot use the adapter 'x'"):
            live.load_adapter("x", own_copy)
        assert live.adapter_names == ["x"]
        live.unload_adapter("x")
        for update, name in zip(last_updates(engine, [plain, old, new]), wanted, strict=True):
            assert np.array_equal(update.logits, wanted[name]), name
        assert "no adapters were loaded" in answer(engine, adapter_name="x").error_message
        live.load_adapter("y", adapters[0])
        live.sleep(2)
        live.wake(True, True)
        assert np.array_equal(logits(engine, adapter_name="y", **long), wanted["a"])


def test_closing_ends_a_change_that_waits(versions):
    with open_engine(versions("dense")[0], session_len=4000, cache_max_entry_count=70) as engine:
        engine.submit([make_request(PROMPT, max_new_tokens=3800)])
        while engine.stats().waiting:
            time.sleep(0.001)
        errors = []

        def reset():
            with pytest.raises(RuntimeError, match="closed") as caught:
                engine.live_model.reset_prefix_cache()
            errors.append(caught.value)

        thread = threading.Thread(target=reset)
        thread.start()
        time.sleep(0.02)
    thread.join()
    assert errors
