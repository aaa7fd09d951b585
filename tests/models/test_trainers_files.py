"""What trainers leave in a checkpoint or an adapter loads, if it changes no logit."""

import copy
import dataclasses
import json
import re

import numpy as np
import peft
import pytest
import torch
import transformers

from support.adapters import PEFT_PREFIX, reference_for, write_adapter
from support.checkpoints import Recipe, write_checkpoint
from support.edited_checkpoints import PROMPT, TINY, edited, logits_of
from support.matching import open_engine
from support.vision_checkpoints import VisionRecipe, write_vision_checkpoint
from tailrace import CheckpointError

RECIPE = Recipe(tied=True, **TINY)
VALUE_HEAD = {"v_head.summary.weight": torch.ones(1, 64), "v_head.summary.bias": torch.ones(1)}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), RECIPE)


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    return write_adapter(tmp_path_factory.mktemp("adapter"), RECIPE, 4, "_proj")


def adding(tensors):
    return lambda stored: stored | tensors


def renaming(pattern, replacement):
    return lambda stored: {re.sub(pattern, replacement, name): values for name, values in stored.items()}


@torch.inference_mode()
def assert_gives(reference, logits):
    np.testing.assert_allclose(logits, reference(torch.tensor([PROMPT])).logits[0], atol=0.02)


LOADED_BY_TRANSFORMERS = {
    "value head": adding(VALUE_HEAD),
    "reward head": adding({"score.weight": torch.ones(1, 64)}),
    "drafting heads": adding({"medusa_head.0.linear.weight": torch.ones(64, 64)}),
    "tables": adding({"model.layers.0.self_attn.rotary_emb.cos_cached": torch.ones(8, 32)}),
    "a wrapped copy": lambda stored: stored | {f"module.{name}": -values for name, values in stored.items()},
    "the body alone": renaming("^model.", ""),
    "an outer model": renaming("^", "model."),
}
# transformers finds none of these weights, and answers with random ones.
WRAPPED = {
    "torch.compile": renaming("^", "_orig_mod."),
    "DDP": renaming("^", "module._orig_mod."),
    "FSDP": renaming(r"(layers\.\d\.)", r"\1_fsdp_wrapped_module._checkpoint_wrapped_module."),
    "TRL": lambda stored: renaming("^", "pretrained_model.")(stored) | VALUE_HEAD,
    "PEFT": renaming("^", PEFT_PREFIX),
}


@pytest.mark.parametrize("name", LOADED_BY_TRANSFORMERS | WRAPPED)
def test_a_trainers_checkpoint_has_the_models_logits(name, model, tmp_path):
    folder = edited(model, tmp_path / "model", {}, (LOADED_BY_TRANSFORMERS | WRAPPED)[name])
    logits = logits_of(folder)
    np.testing.assert_array_equal(logits, logits_of(model))
    if name in LOADED_BY_TRANSFORMERS:
        assert_gives(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), logits)


def test_what_is_left_out_is_named(model, adapter, tmp_path):
    folder = edited(model, tmp_path / "model", {"auto_map": {}}, adding(VALUE_HEAD))
    noted = edited(adapter, tmp_path / "adapter", {"unsloth_training_method": "lora"})
    with open_engine(folder, adapters={"a": noted}) as engine:
        assert re.search("left out: v_head.*'a'.*unsloth_training_method", " ".join(engine.info.notices))


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({}, "lm_head.bias"),
        ({}, f"{PEFT_PREFIX}model.layers.0.mlp.up_proj.lora_A.weight"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "gating.weight"),
    ],
)
def test_a_tensor_that_may_matter_is_still_refused(fields, name, model, tmp_path):
    with pytest.raises(CheckpointError, match=f"{name.removeprefix(PEFT_PREFIX)}` has no place"):
        logits_of(edited(model, tmp_path / "model", fields, adding({name: torch.ones(515)})))


def embeddings(factor=1):
    table = factor * reference_for(RECIPE).lm_head.weight.data
    return {f"{PEFT_PREFIX}{name}.weight": table for name in ("model.embed_tokens", "lm_head")}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("fields", "tensors"),
    [
        ({"unsloth_training_method": "lora", "auto_mapping": {"unsloth_fixed": True}}, None),
        ({"trainer_config": {"steps": 9}, "use_gradient_checkpointing": True, "peft_version": "0.18.0"}, None),
        ({"bias": "all", "modules_to_save": ["score"], "fan_in_fan_out": True}, None),
        ({}, adding(VALUE_HEAD)),
        ({}, lambda stored: stored | embeddings()),
        ({"target_modules": ["q_proj", "mlp.up_proj"]}, None),
        ({"target_modules": r"(?:\bmodel\.layers\.[\d]{1,}\.(?:self_attn)\.(?!k).*)"}, None),
        ({"exclude_modules": ["down_proj"]}, None),
        ({"exclude_modules": r".*\.0\..*"}, None),
        ({"target_modules": ["o_proj", "model.layers.0.mlp.up_proj"], "layers_to_transform": 1}, None),
        ({"alpha_pattern": {"up_proj": 1, "mlp.*": 12}}, None),
    ],
)
def test_a_trainers_adapter_has_pefts_logits(fields, tensors, model, adapter, tmp_path):
    folder = edited(adapter, tmp_path / "adapter", fields, tensors)
    theirs = peft.PeftModel.from_pretrained(copy.deepcopy(reference_for(RECIPE)), folder)
    assert_gives(theirs, logits_of(model, adapter=folder))


@pytest.mark.parametrize("variant", ["velora_config", "monteclora_config"])
def test_variants_that_differ_in_training_alone_have_pefts_logits(variant, model, tmp_path):
    settings = {"velora_config": peft.VeloraConfig(), "monteclora_config": peft.MontecloraConfig()}[variant]
    config = peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False, **{variant: settings})
    torch.manual_seed(0)
    theirs = peft.get_peft_model(copy.deepcopy(reference_for(RECIPE)), config).eval()
    theirs.save_pretrained(tmp_path)
    assert_gives(theirs, logits_of(model, adapter=tmp_path))


def test_an_adapter_may_be_saved_inside_wrappers(model, adapter, tmp_path):
    wrapped = renaming(r"base_model\.model\.(.*)\.weight", r"module.base_model.model._orig_mod.\1.default.weight")
    folder = edited(adapter, tmp_path / "adapter", {}, wrapped)
    np.testing.assert_array_equal(logits_of(model, adapter=folder), logits_of(model, adapter=adapter))


def test_trained_embeddings_are_refused(model, adapter, tmp_path):
    with pytest.raises(CheckpointError, match=r"lm_head\.weight` is not a linear layer's"):
        logits_of(model, adapter=edited(adapter, tmp_path / "adapter", {}, adding(embeddings(1.01))))


def test_an_adapter_may_hold_pairs_for_a_tower_that_they_cannot_change(tmp_path):
    model = write_vision_checkpoint(tmp_path / "model", VisionRecipe("300m", Recipe("qwen2", **TINY)))
    adapter = write_adapter(tmp_path / "adapter", Recipe("qwen2", **TINY), 4)
    expected = logits_of(model, adapter=adapter)

    def with_tower(name, value):
        stem = f"{PEFT_PREFIX}vision_model.encoder.layers.0.mlp.fc1"
        pair = {f"{stem}.lora_A.weight": torch.ones(4, 128), f"{stem}.lora_B.weight": torch.full((192, 4), value)}
        return edited(adapter, tmp_path / name, {}, adding(pair))

    np.testing.assert_array_equal(logits_of(model, adapter=with_tower("untrained", 0.0)), expected)
    trained = with_tower("trained", 0.1)
    np.testing.assert_array_equal(logits_of(model, adapter=trained, language_model_only=True), expected)
    with pytest.raises(CheckpointError, match=r"vision_model.* adapts none"):
        logits_of(model, adapter=trained)


@pytest.mark.parametrize("field", dataclasses.fields(peft.LoraConfig), ids=lambda field: field.name)
def test_no_field_of_pefts_is_taken_for_a_trainers_note(field, model, adapter, tmp_path):
    folder = edited(adapter, tmp_path / "adapter", {field.name: [[1]]})
    try:
        with open_engine(model, adapters={"a": folder}, num_threads=1) as engine:
            assert field.name not in json.dumps(engine.info.notices)
    except CheckpointError as refusal:
        assert f"`{field.name}` is" in str(refusal)
