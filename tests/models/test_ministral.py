"""Ministral 3, alone or inside Mistral 3, gives transformers' logits, also where its queries grow."""

import functools
import json

import pytest
import transformers

from support.edited_checkpoints import edited
from support.matching import (
    MEAN_KL_LIMITS,
    assert_match,
    divergences,
    generate,
    kl_limit,
    open_engine,
    random_prompts,
)
from support.quantized_models import Fp8, save_quantized
from support.saved_models import AWKWARD, save_model, sharp_model
from support.saved_vision_models import take_decoder
from tailrace import CheckpointError

SHORT = 128
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 32.0,
    "original_max_position_embeddings": SHORT,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.5,
}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 32}
# The decoder's type and fields, and whether it is inside Mistral 3.
MODELS = {
    "alone": ("ministral3", {"rope_parameters": YARN, "sliding_window": 37}, False),
    "tied": ("ministral3", {"rope_parameters": YARN, "tie_word_embeddings": True}, True),
    "small-3.1": ("mistral", {"sliding_window": None}, True),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def decoder_and_folder(name):
        model_type, fields, is_nested = MODELS[name]
        model = decoder = sharp_model(model_type, **fields)
        if is_nested:
            tied = decoder.config.tie_word_embeddings
            config = transformers.Mistral3Config(
                text_config=decoder.config.to_dict(), vision_config=TOWER, tie_word_embeddings=tied
            )
            model = take_decoder(transformers.Mistral3ForConditionalGeneration(config), decoder)
        return decoder, save_model(model, tmp_path_factory.mktemp(name))

    return decoder_and_folder


def open_text(folder, device="cpu", **settings):
    return open_engine(folder, device, **{"session_len": 3 * SHORT, "language_model_only": True} | settings)


def run(engine):
    """Queries grow within the second's reply, and twice within the third's prompt."""
    return generate(engine, random_prompts([50, SHORT - 10, 2 * SHORT + 20], AWKWARD["vocab_size"]))


@pytest.mark.parametrize(("name", "tp"), [*((name, 1) for name in MODELS), ("tied", 3)])
def test_matches_transformers(name, tp, device, saved):
    model, folder = saved(name)
    with open_text(folder, device, tp=tp, devices=[0] * tp) as engine:
        assert engine.info.family == ("ministral3" if name == "alone" else "mistral3")
        assert_match(model, run(engine), kl_limit(engine, device))


def test_matches_in_the_fp8_of_its_releases(device, tmp_path):
    def published(tensors):
        names = {".weight_scale": ".weight_scale_inv", ".input_scale": ".activation_scale"}
        return {
            "language_model." + functools.reduce(lambda text, pair: text.replace(*pair), names.items(), name): values
            for name, values in tensors.items()
        }

    model = sharp_model("ministral3", rope_parameters=YARN)
    bare = save_quantized(model, tmp_path / "bare", Fp8("fp8", "tensor"))
    folder = edited(bare, tmp_path / "nested", tensors=published)
    text = json.loads((bare / "config.json").read_text())
    config = {"model_type": "mistral3", "quantization_config": text.pop("quantization_config"), "text_config": text}
    (folder / "config.json").write_text(json.dumps(config))
    with open_text(folder, device, activations="16bit") as engine:
        assert_match(model, run(engine), MEAN_KL_LIMITS[engine.info.dtype])


@pytest.mark.parametrize(
    "overrides",
    [{"sliding_window": None}, {"rope_parameters": {"mscale_all_dim": None}}, {"rope_parameters": {"factor": 2.0}}],
    ids=str,
)
def test_each_field_counts(overrides, saved):
    model, folder = saved("alone")
    with open_text(folder, config_overrides=json.dumps(overrides)) as engine:
        assert all(rows.mean() > MEAN_KL_LIMITS["bfloat16"] for rows in divergences(model, run(engine)))


def test_queries_grow_beyond_the_original_length_alone(saved):
    model, folder = saved("alone")
    with open_text(folder, config_overrides='{"rope_parameters": {"llama_4_scaling_beta": 0}}') as engine:
        assert engine.info.context_limit == 4096
        rows = divergences(model, run(engine))[-1]
    assert rows[:SHORT].mean() < MEAN_KL_LIMITS["float16"] < MEAN_KL_LIMITS["bfloat16"] < rows[SHORT:].mean()


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("tied", {"config_overrides": '{"text_config": {"model_type": "llama"}}'}, 'model_type` is "llama"'),
        ("alone", {"config_overrides": '{"rope_parameters": null}'}, "rope_parameters` is missing"),
    ],
)
def test_what_cannot_run_is_refused_by_name(name, settings, message, saved):
    with pytest.raises(CheckpointError, match=message), open_text(saved(name)[1], **settings):
        pass
