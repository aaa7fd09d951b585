"""Mistral 3 gives transformers' logits after images, on every device and at any `tp`."""

import functools

import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from support.edited_checkpoints import edited
from support.images import blotches, encode, image_part, open_pipeline, user
from support.matching import MEAN_KL_LIMITS, assert_match, divergences
from support.quantizing import quantized, undeclared_linears
from support.saved_models import sharp_model
from support.saved_vision_models import IMAGE_ID, run_with
from support.sharp_towers import Shown, around, text_of, write_with_tower
from tailrace import CheckpointError

TOWER = {"hidden_size": 128, "intermediate_size": 204, "num_hidden_layers": 2, "num_attention_heads": 2}
TOWER |= {"patch_size": 14, "image_size": 280, "hidden_act": "silu"}
# The tower, the model's own fields, and whether the names are the published ones.
MODELS = {
    "silu": (TOWER, {}, True),
    "gelu": (TOWER | {"hidden_act": "gelu", "hidden_size": 144}, {"multimodal_projector_bias": True}, False),
}
PROCESSOR = transformers.PixtralImageProcessorPil(size={"longest_edge": 280}, patch_size=28)
# 10 x 6 tokens, 4 x 10 and 2 x 1.
IMAGES = [blotches(seed, size) for seed, size in enumerate([(378, 222), (90, 260), (30, 20)])]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def reference_and_folder(name):
        tower, fields, published = MODELS[name]
        model = around(sharp_model("mistral", sliding_window=None), "mistral3", tower, **fields)
        tokens = ["[IMG_BREAK]", "[IMG_END]"]
        folder = write_with_tower(tmp_path_factory.mktemp(name), model, PROCESSOR, tokens, published=published)
        return Shown(model, PROCESSOR(IMAGES, return_tensors="pt")), folder

    return reference_and_folder


@pytest.fixture(scope="module")
def pipe(saved):
    with open_pipeline(saved("silu")[1]) as opened:
        yield opened


@pytest.mark.parametrize(("name", "ranks"), [("silu", 1), ("gelu", 3)])
def test_the_logits_match(saved, device, name, ranks):
    reference, folder = saved(name)
    with open_pipeline(folder, device, max_prefill_token_num=45, tp=ranks, devices=[0] * ranks) as pipe:
        assert_match(reference, [run_with(pipe, IMAGES)], MEAN_KL_LIMITS["float16"])


@pytest.mark.parametrize("field", [{"hidden_act": "gelu"}, {"rope_parameters": {"rope_theta": 1000}}], ids=str)
def test_each_field_counts(saved, field):
    reference, folder = saved("silu")
    with open_pipeline(folder, hf_overrides={"vision_config": field}) as pipe:
        assert divergences(reference, [run_with(pipe, IMAGES)])[0].mean() > 3 * MEAN_KL_LIMITS["float16"]


def test_the_quantiser_tells_other_engines_that_the_tower_keeps_16_bits(saved, tmp_path):
    assert not undeclared_linears(quantized(saved("silu")[1], tmp_path, w_group_size=32, calib_samples=0).folder)


@settings(max_examples=25)
@given(st.tuples(*[st.integers(5, 700) | st.sampled_from([28, 56, 280, 281])] * 2))
def test_the_pixels_and_the_prompt_are_the_processors(pipe, size):
    image = blotches(0, size)
    ids = encode(pipe, [user(image_part(image))], templated=False)
    expected = PROCESSOR([image], do_rescale=False, do_normalize=False)
    [(_, picture)] = ids.pictures
    pixels = np.frombuffer(picture.tobytes(), np.uint8).reshape(picture.height, picture.width, 3)
    np.testing.assert_array_equal(pixels.transpose(2, 0, 1), expected.pixel_values[0])
    lines = ["[IMG]" * (picture.width // 28)] * (picture.height // 28)
    assert text_of(pipe, ids, "[IMG]") == "[IMG_BREAK]".join(lines) + "[IMG_END]"


def test_an_images_options(pipe):
    assert encode(pipe, [user(image_part(IMAGES[0], max_pixels=20 * 28 * 28))]).count(IMAGE_ID) == 5 * 3
    assert "has min_pixels" in pipe([user(image_part(IMAGES[0], min_pixels=5000))]).error_message


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"vision_feature_layer": -2}, "vision_feature_layer"),
        ({"vision_feature_layer": [-1, -2]}, "vision_feature_layer"),
        ({"projector_hidden_act": "silu"}, "projector_hidden_act"),
        ({"vision_config": {"hidden_act": "relu"}}, "hidden_act"),
        ({"vision_config": {"model_type": "siglip_vision_model"}}, "model_type"),
        ({"spatial_merge_size": 3}, "merging_layer"),
    ],
)
def test_a_setting_that_we_cannot_follow_is_refused(saved, tmp_path, fields, message):
    with pytest.raises(CheckpointError, match=message):
        open_pipeline(edited(saved("silu")[1], tmp_path / "model", fields))
