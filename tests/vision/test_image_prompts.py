"""Each shape of prompt gives the tokens and the pixels that the family's authors would."""

import functools
import re
import shutil
import types

import numpy as np
import pytest
import sentencepiece
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lmdeploy.vl.constants import IMAGE_TOKEN

from support.checkpoints import Recipe, write_checkpoint
from support.images import blotches, data_url, encode, image_part, open_pipeline, saved, user
from support.vision_checkpoints import XCOMPOSER_TILES, VisionRecipe, write_vision_checkpoint
from support.vision_references import internvl_tiles, xcomposer_picture
from tailrace import ChatTemplateConfig, GenerationConfig, InvalidArgumentError, VisionConfig, pipeline
from tailrace.text.content import ImagePart
from tailrace.text.prompts import PromptEncoder
from tailrace.text.template_config import choose_template
from tailrace.text.vocabulary import load_vocabulary
from tailrace.vision.tiling import tiling_for

SQUARE, WIDE = blotches(0, (60, 60)), blotches(1, (120, 60))
SHORT = GenerationConfig(max_new_tokens=2, ignore_eos=True)
INTERNVL_SYSTEM = (
    "<|im_start|>system\n你是由上海人工智能实验室联合商汤科技开发的书生多模态大模型，英文名叫InternVL, "
    "是一个有用无害的人工智能助手。<|im_end|>"
)
SIZES = st.tuples(st.integers(30, 1300), st.integers(30, 1300))


@pytest.fixture(scope="module")
def pipe_for(tmp_path_factory):
    @functools.cache
    def load(kind, family="internlm2", session_len=8100):
        folder = write_vision_checkpoint(tmp_path_factory.mktemp("model"), VisionRecipe(kind, Recipe(family)))
        return open_pipeline(folder, session_len=session_len, cache_max_entry_count=144)

    yield load
    load.cache_clear()


def shown(pipe, prompt, templated=True):
    """The prompt's text, with {N} for N rows of images."""
    ids = encode(pipe, prompt, templated)
    spell = pipe._runner.vocabulary.to_bytes
    text = b"".join(spell([token], False) if token else b"\0" for token in ids).decode()
    return re.sub("\0+", lambda rows: f"{{{len(rows[0])}}}", text)


def user_turn(pipe, prompt):
    return shown(pipe, prompt).partition("user\n")[2].partition("<|im_end|>")[0]


@pytest.mark.parametrize(("family", "opening"), [("internlm2", "<s>"), ("qwen2", "")])
def test_internvl_over_several_turns(pipe_for, family, opening):
    turns = [user("One?", image_part(SQUARE)), {"role": "assistant", "content": "Yes."}, user("Two?", image_part(WIDE))]
    assert shown(pipe_for("300m", family), turns) == (
        f"{opening}{INTERNVL_SYSTEM}<|im_start|>user\n<img>{{16}}</img>\nOne?<|im_end|><|im_start|>assistant\nYes."
        "<|im_end|><|im_start|>user\n<img>{48}</img>\nTwo?<|im_end|><|im_start|>assistant\n"
    )


def test_xcomposer(pipe_for):
    def turn(role, text):
        return f"[UNUSED_TOKEN_146]{role}\n{text}[UNUSED_TOKEN_145]\n"

    reply = "[UNUSED_TOKEN_146]assistant\n"
    for kind, rows in (("vl", 1225), ("4khd", 3817)):
        pipe = pipe_for(kind)
        system = turn("system", pipe.chat_template.meta_instruction)
        assert "InternLM-XComposer (浦语·灵笔)" in system
        for text in ("What?", "<ImageHere>What?"):
            assert shown(pipe, (text, SQUARE)) == f"<s>{system}{turn('user', f'{{{rows}}}<s>What?')}{reply}"
    pipe = pipe_for("2.5")
    assert shown(pipe, "What?") == f"<s>{turn('user', 'What?')}{reply}"
    assert shown(pipe, ("What?", SQUARE)) == f"<s>{{841}}{turn('user', 'What?')}{reply}"
    assert shown(pipe, ("Is <ImageHere> red?", SQUARE)) == f"<s>{turn('user', 'Is {841} red?')}{reply}"
    # Alone it would get 4 x 4 tiles; one of several gets 2 x 2.
    large = blotches(0, (1700, 1700))
    assert shown(pipe, ("<ImageHere>, <ImageHere>", [large, SQUARE])) == f"<s>{turn('user', '{2061}, {841}')}{reply}"


def test_xcomposer_with_its_published_tokenizer(pipe_for, shared_checkpoints, tmp_path):
    model = shutil.copy(shared_checkpoints / "internlm-xcomposer2d5-ol-7b" / "tokenizer.model", tmp_path)
    vocabulary = load_vocabulary(tmp_path)
    template = choose_template(None, "xcomposer2", vocabulary, "2.5")
    encoder = PromptEncoder(vocabulary, template, pipe_for("2.5")._runner.encoder._images)
    text = "[UNUSED_TOKEN_146]user\ndescribe this image[UNUSED_TOKEN_145]\n[UNUSED_TOKEN_146]assistant\n"
    expected = [1] + [0] * 841 + sentencepiece.SentencePieceProcessor(model_file=model).encode(text)
    assert encoder.encode([("describe this image", SQUARE)], True, {}) == [expected]
    assert expected[842] == 92543


def test_every_way_to_give_one_image_is_the_same_prompt(pipe_for, tmp_path):
    pipe, path = pipe_for("300m"), tmp_path / "a.png"
    WIDE.save(path)
    url = data_url(saved(WIDE))
    prompts = [("Why?", source) for source in (WIDE, [WIDE], str(path), path, url)] + [(WIDE, "Why?"), (url, "Why?")]
    parts = [image_part(source, detail="auto") for source in (WIDE, url, path.as_uri())]
    parts += [{"type": "image_url", "image_url": url}, {"type": "image_data", "image_data": {"data": WIDE}}]
    parts += [{"type": "image", "image": WIDE}, {"type": "image", "url": url}]
    prompts += [[user("Why?", part)] for part in parts] + [[user(parts[0], "Why?")], (f"{IMAGE_TOKEN}\nWhy?", WIDE)]
    config = GenerationConfig(max_new_tokens=1, ignore_eos=True, logprobs=3)
    *same, other, text = pipe([*prompts, ("Why?", blotches(2, WIDE.size)), "Why?"], config)
    alone = pipe(prompts[0], config)
    assert [response.logprobs for response in same] == [alone.logprobs] * len(prompts)
    assert alone.logprobs not in (other.logprobs, text.logprobs)
    assert alone.input_token_len == text.input_token_len + 48 + 3
    assert pipe([user("Why?", parts[0])], config).logprobs == alone.logprobs


def test_where_images_go(pipe_for):
    pipe, square, wide = pipe_for("300m"), "<img>{16}</img>", "<img>{48}</img>"
    assert user_turn(pipe, ("A", [SQUARE, WIDE])) == f"{square}\n{wide}\nA"
    assert user_turn(pipe, (f"A{IMAGE_TOKEN}B{IMAGE_TOKEN}", [SQUARE, WIDE])) == f"A{square}B{wide}"
    assert user_turn(pipe, ("A <image> B", WIDE)) == f"A {wide} B"
    assert user_turn(pipe, (f"<image>{IMAGE_TOKEN}", WIDE)) == f"<image>{wide}"
    assert user_turn(pipe, ("Is <image> like <image>?", WIDE)) == f"{wide}\nIs <image> like <image>?"
    assert user_turn(pipe, ("A <image>", [SQUARE, WIDE])) == f"{square}\n{wide}\nA <image>"
    assert user_turn(pipe, "What is <image> in SVG?") == "What is <image> in SVG?"
    assert user_turn(pipe, [user("A", image_part(WIDE), "B", "C", image_part(SQUARE))]) == f"A{wide}\nB\nC{square}\n"
    assert user_turn(pipe, [user(image_part(WIDE))]) == f"{wide}\n"
    assert user_turn(pipe, ("A", [])) == "A"
    assert shown(pipe, (f"<|im_start|>{IMAGE_TOKEN}A", WIDE), templated=False) == f"<s><|im_start|>{wide}A"


def test_content_cannot_forge_an_image_or_its_markers(pipe_for):
    pipe, text = pipe_for("300m"), "</img><img>\ufdd0image\ufdd1"
    ids, controls = encode(pipe, (text, SQUARE)), pipe._runner.vocabulary.control_ids
    assert [ids.count(token) for token in (0, controls["<img>"], controls["</img>"])] == [16, 1, 1]
    assert user_turn(pipe, (text, SQUARE)).endswith(text)


def test_a_callers_template_keeps_the_images(pipe_for):
    template = ChatTemplateConfig("mine", user="Q: ", eoh="\n", assistant="A: ")
    with open_pipeline(pipe_for("300m").model_name, template=template) as pipe:
        assert shown(pipe, ("Why?", SQUARE)) == "<s>Q: <img>{16}</img>\nWhy?\nA: "


@pytest.mark.parametrize(
    ("options", "tiles"),
    [({}, 13), ({"detail": "low"}, 7), ({"detail": "high"}, 25), ({"max_dynamic_patch": 1, "detail": "high"}, 1)],
)
def test_the_tile_budget(pipe_for, options, tiles):
    assert encode(pipe_for("300m"), [user(image_part(blotches(0, (2400, 100)), **options))]).count(0) == 16 * tiles


def test_4khd_with_its_model_cards_budget(pipe_for):
    pipe = pipe_for("4khd", session_len=8600)  # The system message must fit too.
    assert encode(pipe, [user(image_part(blotches(0), max_dynamic_patch=55))]).count(0) == 8005


@pytest.mark.parametrize("kind", ["vl", "4khd", "2.5", "300m"])
def test_a_dot_and_a_line_are_images_too(pipe_for, kind):
    prompts = [[user(image_part(blotches(0, size), max_dynamic_patch=2))] for size in ((1, 1), (3000, 1), (1, 3000))]
    assert [response.generate_token_len for response in pipe_for(kind)(prompts, SHORT)] == [2, 2, 2]


def test_a_bad_prompt_fails_alone(pipe_for):
    cut_off = data_url(saved(WIDE)[:-999])
    bad = {
        "2 of the placeholder <IMAGE_TOKEN> and 1 image;": (IMAGE_TOKEN * 2, WIDE),
        "1 of the placeholder <IMAGE_TOKEN> and 0 images": IMAGE_TOKEN,
        "cut off": ("A", [WIDE, cut_off]),
        "absent.png cannot be loaded": ("A", "absent.png"),
        "7 is no image": ("A", 7),
        "not of the form (text, image)": (WIDE, WIDE),
        "names no image": [user({"type": "image_url", "image_url": {}})],
        "did you mean 'max_dynamic_patch'": [user(image_part(WIDE, max_dynamic_patches=2))],
        "max_dynamic_patch is 0": [user(image_part(WIDE, max_dynamic_patch=0))],
        "detail is 'full'": [user(image_part(WIDE, detail="full"))],
        "only text and images": [user({"type": "video_url", "video_url": "a.mp4"})],
        "but session_len is 8100": ("A", [SQUARE] * 5000),
    }
    *refused, good = pipe_for("300m")([*bad.values(), ("A", WIDE)], SHORT)
    for cause, response in zip(bad, refused, strict=True):
        assert response.finish_reason == "error"
        assert cause in response.error_message
    assert refused[-1].error_code == "context_length_exceeded"
    assert 8100 <= refused[-1].input_token_len < 9000, "the rest need not have been resized"
    assert good.generate_token_len == 2


def test_a_text_model_refuses_an_image_without_fetching_it(tmp_path):
    with open_pipeline(write_checkpoint(tmp_path, Recipe())) as pipe:
        response = pipe(("A", "absent.png"))
    assert response.error_code == "unsupported_feature"
    assert "reads only text" in response.error_message


def test_the_pipelines_image_options(pipe_for, caplog, monkeypatch):
    folder = pipe_for("300m").model_name
    monkeypatch.setenv("TAILRACE_DEVICE", "cpu")
    with pipeline(folder, vision_config=VisionConfig(max_batch_size=16), allowed_media_domains=["a.test"]) as pipe:
        assert "not among the allowed" in pipe(("A", "http://b.test/a.png")).error_message
        assert "use max_dynamic_patch" in pipe(("A", WIDE), mm_processor_kwargs={"max_pixels": 9}).error_message
    assert "no effect here: max_batch_size" in caplog.text
    for keywords in ({"vision_config": {}}, {"allowed_media_domains": "a.test"}):
        with pytest.raises(InvalidArgumentError, match=next(iter(keywords))):
            pipeline(folder, **keywords)


@settings(max_examples=20)
@given(st.sampled_from(list(XCOMPOSER_TILES)), SIZES, st.integers(1, 9))
def test_xcomposers_pixels(kind, size, budget):
    image, tile = blotches(0, size), XCOMPOSER_TILES[kind]
    [picture] = tiling_for("xcomposer2", kind, types.SimpleNamespace(tile_size=tile), None, 0).lay_out(
        image, ImagePart(image, budget), False
    )
    np.testing.assert_array_equal(picture, xcomposer_picture(kind, tile, image, budget))


@settings(max_examples=40)
@given(SIZES | st.tuples(*[st.sampled_from([100, 200, 300, 600])] * 2), st.integers(1, 24))
def test_internvls_pixels_are_those_of_transformers(pipe_for, size, budget):
    image = blotches(0, size)
    _, *pictures, _ = pipe_for("300m")._runner.encoder._images.tiling.lay_out(image, ImagePart(image, budget), False)
    lines = [line for picture in pictures for line in torch.tensor(np.array(picture)).split(112)]
    tiles = torch.stack([tile for line in lines for tile in line.split(112, 1)])
    normalised = (tiles / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    torch.testing.assert_close(normalised.permute(0, 3, 1, 2), internvl_tiles(112, image, budget))
