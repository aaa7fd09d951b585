"""Qwen's models see a video as they do under transformers. The videos here are lists of frames, which need no PyAV."""

import functools
import itertools
import json
import shutil
import sys
import types

import numpy as np
import pytest
import torch
import transformers
from transformers.video_utils import VideoMetadata

from support.images import blotches, data_url, encode, image_part, open_pipeline, saved, user
from support.matching import DECODE_STEPS, MEAN_KL_LIMITS, Run, assert_match, divergences, kl_limit, open_engine
from support.requests import make_request, run
from support.saved_qwen3_vision import PROCESSOR, Qwen3Recipe, qwen3_model, write_qwen3
from support.saved_vision_models import IMAGE_ID, QwenRecipe, qwen_model, write_qwen
from support.servers import threaded
from support.text_folders import edit_json
from support.videos import VIDEO_PAD, frames_of, processed, video_part, video_processor_class, with_video_token
from support.vision_checkpoints import VisionRecipe, write_vision_checkpoint
from tailrace import GenerationConfig, InvalidArgumentError, _core
from tailrace.text.content import VideoOptions
from tailrace.vision import encode_video_base64
from tailrace.vision.processors import read_qwen_video_processor
from tailrace.vision.video_layout import VideoLayout

RECIPES = {
    "qwen2_vl": QwenRecipe("qwen2_vl"),
    "qwen2_5_vl": QwenRecipe("qwen2_5_vl"),
    "qwen3_vl": Qwen3Recipe("qwen3_vl"),
    "qwen3_vl_moe": Qwen3Recipe("qwen3_vl_moe", heads=1, head_dim=64),
    "qwen3_5": Qwen3Recipe("qwen3_5", heads=1, head_dim=64),
    "qwen3_5_moe": Qwen3Recipe("qwen3_5_moe", heads=1, head_dim=64),
}
# The first has an odd count, and lasts beyond its longer side. The second is one pair, which Qwen3's budget shrinks.
VIDEOS, RATES = [frames_of(9, (100, 60)), frames_of(2, (150, 330), 20)], [0.7, 2]
IMAGE = blotches(30, (90, 70))
VIDEO, IMAGE_MARK = (f"<|vision_start|>{pad}<|vision_end|>" for pad in (VIDEO_PAD, "<|image_pad|>"))
TEXT = f"Is {VIDEO} like {IMAGE_MARK}{VIDEO} a river?"
PROMPT = [user(TEXT, image_part(IMAGE), *(video_part(one, fps=fps) for one, fps in zip(VIDEOS, RATES, strict=True)))]
SHORT = GenerationConfig(max_new_tokens=4, ignore_eos=True)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def folder_and_model(name):
        folder, recipe = tmp_path_factory.mktemp(name), RECIPES[name]
        if isinstance(recipe, QwenRecipe):
            return with_video_token(write_qwen(folder, recipe)), qwen_model(recipe)
        model = qwen3_model(recipe)
        size = {"shortest_edge": 4096, "longest_edge": 65536}
        (folder / "video_preprocessor_config.json").write_text(json.dumps(PROCESSOR | {"size": size}))
        return with_video_token(write_qwen3(folder, recipe, model)), model

    return folder_and_model


@pytest.fixture(scope="module")
def pipe(checkpoint):
    with open_pipeline(checkpoint("qwen3_vl")[0]) as opened:
        yield opened


class Shown:
    """transformers' model, called as a decoder is, with its processor's inputs for `PROMPT`."""

    def __init__(self, folder, model):
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        text = tokenizer.apply_chat_template(
            [{"role": "user", "content": TEXT}], add_generation_prompt=True, tokenize=False
        )
        self.inputs = dict(processed(folder, model.config.model_type, text, VIDEOS, RATES, [IMAGE]))
        self.kinds = self.inputs.pop("mm_token_type_ids")
        self.ids = self.inputs.pop("input_ids").masked_fill(self.kinds > 0, IMAGE_ID)[0].tolist()
        self.video_id = model.config.video_token_id = tokenizer.convert_tokens_to_ids(VIDEO_PAD)
        self.model, self.config = model, model.config.text_config

    def __call__(self, tokens, use_cache):
        kinds = torch.nn.functional.pad(self.kinds, (0, tokens.shape[1] - len(self.ids)))
        inputs = {
            name: value for name, value in self.inputs.items() if name not in ("attention_mask", "video_metadata")
        }
        tokens = tokens.masked_fill(kinds == 2, self.video_id)
        return self.model(input_ids=tokens, mm_token_type_ids=kinds, use_cache=use_cache, **inputs)


def run_of(pipe, shown):
    fields = {"temperature": 1.0, "top_k": 0, "random_seed": 1, "bad_token_ids": [IMAGE_ID, shown.video_id]}
    config = GenerationConfig(max_new_tokens=DECODE_STEPS + 1, output_logits="all", ignore_eos=True, **fields)
    response = pipe(PROMPT, config)
    assert response.finish_reason == "length", response.error_message
    assert encode(pipe, PROMPT) == shown.ids
    return Run(len(shown.ids), shown.ids + response.token_ids[:-1], response.logits.numpy())


@pytest.mark.parametrize(("name", "ranks"), [*((name, 1) for name in RECIPES), ("qwen2_5_vl", 2), ("qwen3_vl", 2)])
def test_the_logits_match(checkpoint, device, name, ranks):
    folder, model = checkpoint(name)
    shown = Shown(folder, model)
    with open_pipeline(folder, device, max_prefill_token_num=23, tp=ranks, devices=[0] * ranks) as pipe:
        assert_match(shown, [run_of(pipe, shown)], kl_limit(pipe._runner.engine, device))


def test_intern_s2_preview_takes_images_and_videos(checkpoint, device, tmp_path):
    folder, model = checkpoint("qwen3_5_moe")
    shown, own = Shown(folder, model), shutil.copytree(folder, tmp_path / "model")
    edit_json(
        own / "config.json", model_type="intern_s2_preview", architectures=["InternS2PreviewForConditionalGeneration"]
    )
    with open_pipeline(own, device) as pipe:
        assert pipe._runner.info.family == "intern_s2_preview"
        assert_match(shown, [run_of(pipe, shown)], MEAN_KL_LIMITS["float16"])


def with_frames(order):
    def fault(shown, _):
        pixels = shown.inputs["pixel_values_videos"]
        shown.inputs["pixel_values_videos"] = pixels.unflatten(1, (3, 2, -1))[:, :, order].flatten(1)

    return fault


def with_seconds(change):
    return lambda shown, _: shown.inputs.update(second_per_grid_ts=change(shown.inputs["second_per_grid_ts"]))


def without_time(shown, patch):
    place = shown.model.model.get_vision_position_ids

    def still(start, *sizes, **options):
        positions = place(start, *sizes, **options)
        positions[0] = start
        return positions

    patch.setattr(shown.model.model, "get_vision_position_ids", still)


def without_deepstack(shown, patch):
    describe = shown.model.model.get_video_features

    def shallow(*inputs, **options):
        features = describe(*inputs, **options)
        features.deepstack_features = torch.utils._pytree.tree_map(torch.zeros_like, features.deepstack_features)
        return features

    patch.setattr(shown.model.model, "get_video_features", shallow)


@pytest.mark.parametrize(
    ("name", "faults"),
    [
        ("qwen2_vl", [without_time]),
        ("qwen2_5_vl", [with_seconds(torch.ones_like), with_seconds(torch.floor), with_frames([1, 0])]),
        ("qwen3_vl", [without_deepstack, with_frames([0, 0]), with_frames([1, 0])]),
    ],
)
def test_the_match_needs_each_feature(checkpoint, name, faults):
    folder, model = checkpoint(name)
    with open_pipeline(folder) as pipe:
        found = run_of(pipe, Shown(folder, model))
    for number, fault in enumerate(faults):
        with pytest.MonkeyPatch.context() as patch:
            fault(shown := Shown(folder, model), patch)
            assert divergences(shown, [found])[0].mean() > 3 * MEAN_KL_LIMITS["float16"], number


def layout_for(name, folder):
    vision = types.SimpleNamespace(tile_size=32 if "3" in name else 28, frames=2, max_picture_tiles=0)
    vision.ticks_per_second = 0
    return VideoLayout(vision, read_qwen_video_processor(folder, name), 10**6)


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"size": {"shortest_edge": 4096, "longest_edge": 25165824}, "fps": 0.5, "min_frames": 10, "max_frames": 99},
        {"size": {"shortest_edge": 50000, "longest_edge": 9000000}, "cap_pixels_per_frame": True},
        {"cap_pixels_per_frame": True, "max_video_tokens": 300},
    ],
)
def test_frames_and_sizes_are_the_processors(name, settings, tmp_path, monkeypatch):
    (tmp_path / "processor_config.json").write_text(json.dumps({"video_processor": settings}))
    layout, theirs = layout_for(name, tmp_path), video_processor_class(name).from_pretrained(tmp_path)
    monkeypatch.setattr(transformers.image_processing_backends.TorchvisionBackend, "resize", lambda _, size, **__: size)
    tile, limits = theirs.patch_size * 2, (theirs.cap_pixels_per_frame, theirs.max_video_tokens)
    lengths = [(2, 30), (5, 1), (7, 30), (301, 30000 / 1001), (1000, 25), (53957, 24)]
    shapes = [(1920, 1080), (360, 641), (48, 48), (20, 500)]
    for (count, rate), size, options in itertools.product(lengths, shapes, [{}, {"fps": 3.3}, {"num_frames": 2}]):
        plan = layout.plan(types.SimpleNamespace(count=count, rate=rate, size=size), VideoOptions(**options))
        indices = theirs.sample_frames(VideoMetadata(count, rate), **options or {"fps": theirs.fps or 2}).tolist()
        assert plan.indices == indices + indices[-1:] * (len(indices) % 2), (count, options)
        blank = torch.empty(1, len(indices), 3, *size[::-1], device="meta")
        resized = theirs.resize(blank, theirs.size, None, tile, 2, *limits)
        assert plan.grid == (resized.width // tile, resized.height // tile), (count, size, options)


def test_the_published_template_and_processor(checkpoint, shared_checkpoints, tmp_path):
    folder = shutil.copytree(checkpoint("qwen3_5")[0], tmp_path / "model")
    for file in ("chat_template.jinja", "video_preprocessor_config.json"):
        shutil.copyfile(shared_checkpoints / "Qwen3.5-0.8B" / file, folder / file)
    frames = frames_of(3, (333, 200))
    chat = [user({"type": "video", "video": frames}, "What?")]
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    expected = processed(folder, "qwen3_5", text, [frames], [2])
    with open_pipeline(folder) as pipe:
        assert encode(pipe, chat) == expected.input_ids.masked_fill(expected.mm_token_type_ids > 0, 0)[0].tolist()


def video_request(pairs, ticks, new_tokens=130):
    """Each pair is the seeds of two frames of 5 x 4 tiles."""
    request = make_request(
        [7, 8, 9, *[IMAGE_ID] * 20 * len(pairs), *range(10, 20)], max_new_tokens=new_tokens, logprobs=0
    )
    for place, (seeds, tick) in enumerate(zip(pairs, ticks, strict=True)):
        pixels = np.concatenate([blotches(seed, (140, 112)) for seed in seeds])
        request.add_image(3 + 20 * place, _core.Picture(pixels, 2, tick))
    return request


def test_bits_ignore_chunks_caches_and_preemption_and_the_caches_tell_videos_apart(checkpoint):
    pairs, ticks = [(seed, seed + 1) for seed in range(0, 14, 2)], [None, *range(100, 700, 100)]
    requests = [
        video_request(pairs, ticks),  # Its positions pass session_len.
        video_request(pairs, [None, *range(1, 7)]),
        video_request([(0, 99), *pairs[1:]], ticks),
        video_request([*pairs[:-1], (13, 12)], ticks),
    ]
    opened = functools.partial(open_engine, checkpoint("qwen2_5_vl")[0], session_len=320)
    with opened() as engine:
        expected = [run(engine, request)[0].logprobs for request in requests]
    assert len(set(map(tuple, expected))) == len(requests)
    tight = {"max_prefill_token_num": 17, "cache_max_entry_count": 8, "max_tile_batch": 20, "tile_cache_size": 45}
    with opened(enable_prefix_caching=True, **tight) as engine:
        assert [one.logprobs for one in run(engine, *requests)] == expected
        assert engine.stats().preemptions > 0
    with opened(enable_prefix_caching=True, cache_max_entry_count=32) as engine:
        found = [run(engine, request)[0] for request in (*requests, requests[0])]
        assert [one.logprobs for one in found] == [*expected, expected[0]]
        assert [one.cached_tokens for one in found] == [0, 0, 0, 64, 128]
        assert engine.stats().tiles_encoded == len(pairs) + 2


def test_the_engine_refuses_misplaced_frames(checkpoint):
    pairs, three = [(0, 1)] * 3, make_request([IMAGE_ID] * 9)
    three.add_image(0, _core.Picture(np.zeros((84, 28, 3), np.uint8), 3))
    bad = [(video_request(pairs, ticks), "has a tick") for ticks in ([0, 1, 2], [None, 2, 1], [None, -1, 2])]
    bad += [(video_request(pairs, [None, 1, 2**24]), "last so long"), (three, "has 3 frames")]
    with open_engine(checkpoint("qwen2_5_vl")[0]) as engine:
        for request, cause in bad:
            assert cause in run(engine, request)[0].error_message


def seen(pipe, part):
    """The text around a video's pictures, and their sizes."""
    ids = encode(pipe, [user(part)], templated=False)
    text = pipe._runner.vocabulary.to_bytes([id_ for id_ in ids if id_ != IMAGE_ID], skip_special=True).decode()
    return text, {(picture.width, picture.height) for _, picture in ids.pictures}


@pytest.mark.parametrize(
    ("count", "options", "times", "size"),
    [
        (1, {}, [0], (192, 128)),
        (3, {}, [0.25, 1], (128, 96)),
        (4, {"fps": 0.1, "max_pixels": 7000}, [5, 25], (96, 64)),
        (7, {"fps": 1, "nframes": 4, "total_pixels": 4096}, [1, 5], (32, 32)),
        (7, {"fps": 1, "max_frames": 2, "min_pixels": 90000}, [3], (384, 256)),
        (2, {"resized_width": 64, "resized_height": 128}, [0.25], (64, 128)),
    ],
)
def test_options(pipe, count, options, times, size):
    found = seen(pipe, {"type": "video", "video": frames_of(count, (192, 128)), **options})
    assert found == ("".join(f"<{time:.1f} seconds>" for time in times), {size})


def test_frames_may_come_in_any_form(pipe, tmp_path):
    frames = frames_of(2)
    frames[0].save(tmp_path / "first.png")
    forms = [frames, np.stack(frames), torch.from_numpy(np.stack(frames)), (tmp_path / "first.png", saved(frames[1]))]
    forms.append(f"data:video/jpeg;base64,{encode_video_base64(frames, 'PNG')}")
    for form in forms:
        [(_, picture)] = encode(pipe, [user(video_part(form))]).pictures
        assert picture.tobytes() == np.stack(frames).tobytes()
    parts = [video_part(f"data:video/{label};base64,{encode_video_base64(frames)}") for label in ("jpeg", "mp4")]
    assert len({encode(pipe, [user(part)]).pictures[0][1].tobytes() for part in parts}) == 1


def test_a_call_s_options_are_those_of_its_parts(pipe):
    frames, config = frames_of(8), GenerationConfig(max_new_tokens=1, output_logits="all")

    def logits(image_options, video_options, **keywords):
        prompt = [user(image_part(IMAGE, **image_options), video_part(frames, **video_options), "What?")]
        return pipe(prompt, config, **keywords).logits

    expected = logits({"max_pixels": 2048}, {"num_frames": 4, "longest_edge": 16384})
    assert expected.shape != logits({}, {}).shape
    bounds = {"image": {"max_pixels": 2048}, "video": {"max_pixels": 16384}}
    loading = {"video": {"num_frames": 4, "fps": -1}, "image": {"image_mode": "RGB"}}
    assert torch.equal(logits({}, {}, media_io_kwargs=loading, mm_processor_kwargs=bounds), expected)
    flat = {"max_pixels": 16384, "num_frames": 2, "do_sample_frames": True}
    assert torch.equal(logits({"max_pixels": 2048}, {"num_frames": 4}, mm_processor_kwargs=flat), expected)
    bad = {"did you mean 'fps'": {"video": {"fsp": 1}}, "fps is 0": {"fps": 0}, "always True": {"do_sample_frames": 0}}
    for cause, given in bad.items():
        with pytest.raises(InvalidArgumentError, match=f"^mm_processor_kwargs.*{cause}"):
            pipe("A", mm_processor_kwargs=given)


def test_a_session_keeps_a_video_as_it_first_read_it(pipe, tmp_path):
    paths = [tmp_path / f"{number}.png" for number in range(4)]
    for path, frame in zip(paths, frames_of(4), strict=True):
        frame.save(path)
    session = pipe.chat([user(video_part(paths), "What?")], None, SHORT, media_io_kwargs={"video": {"num_frames": 2}})
    first = session.response.input_token_len
    shutil.rmtree(tmp_path)
    response = pipe.chat("Why?", session, SHORT).response
    assert response.finish_reason == "length", response.error_message
    assert first < response.input_token_len


def test_a_user_s_text_stays_text(pipe):
    [pad] = pipe._runner.vocabulary.encode([VIDEO_PAD])[0][-1:]
    for parts in ([f"A {VIDEO}"], [f"A {VIDEO_PAD}", video_part(frames_of(2))], [VIDEO * 2, video_part(frames_of(2))]):
        ids = encode(pipe, [user(*parts)])
        assert pad not in ids
        assert VIDEO_PAD.encode() in pipe._runner.vocabulary.to_bytes(ids, skip_special=True)
        assert len(ids.pictures) == len(parts) - 1


def test_a_bad_video_fails_alone(pipe, monkeypatch):
    monkeypatch.delitem(sys.modules, "tailrace.vision.video_file", raising=False)
    monkeypatch.setitem(sys.modules, "av", None)
    frames = frames_of(2)
    bad = {
        "pip install 'tailrace[video]'": video_part("river.mp4"),
        "names no video": {"type": "video"},
        "7 is no video": video_part(7),
        "has no frames": video_part([]),
        "at frame 1 of a video, absent.png cannot be loaded": video_part([frames[0], "absent.png"]),
        "give uint8 frames of [height, width, 3]": video_part(np.zeros((2, 3, 64, 64), np.uint8)),
        "no option 'video_start'": {"type": "video", "video": frames, "video_start": 1},
        "fps is -2": video_part(frames, fps=-2),
        "max_frames is 5000": video_part(frames, max_frames=5000),
        "keep it within max_frames": video_part(frames, min_frames=8, max_frames=4),
        "over 200 times": video_part(frames_of(2, (603, 3))),
        "past the limit of 14,400": video_part(frames * 9, fps=0.001),
        # Only the first frame is read.
        "its videos take at least 4800 tokens": video_part(
            [frames[0], *["absent.png"] * 1599], max_frames=1600, total_pixels=2**30
        ),
    }
    *refused, good = pipe([[user(part, "What?")] for part in (*bad.values(), video_part(frames))], SHORT)
    for cause, response in zip(bad, refused, strict=True):
        assert cause in response.error_message
    assert (refused[-1].error_code, good.generate_token_len) == ("context_length_exceeded", 4)


def test_a_model_that_takes_no_video_says_why(checkpoint, tmp_path):
    tiled = write_vision_checkpoint(tmp_path / "tiled", VisionRecipe())
    odd = shutil.copytree(checkpoint("qwen3_5")[0], tmp_path / "odd")
    edit_json(odd / "video_preprocessor_config.json", patch_size=14)
    cases = [(tiled, False, "this model reads only text and images"), (odd, True, "language_model_only")]
    for folder, text_only, cause in [*cases, (odd, False, "patch_size is 14")]:
        with open_pipeline(folder, language_model_only=text_only) as pipe:
            response = pipe([user(video_part("absent.mp4"), "What?")])
        assert response.error_code == "unsupported_feature"
        assert response.error_message.startswith("the prompt has a video, but ")
        assert cause in response.error_message


def test_over_http(checkpoint, tmp_path):
    frames, route = frames_of(6), "/v1/chat/completions"
    frames[0].save(tmp_path / "closed.png")
    with threaded(checkpoint("qwen3_vl")[0]) as server:
        wanted = server.pipe([user(video_part(frames, num_frames=4), "What?")], GenerationConfig(max_new_tokens=5))
        fields = {"temperature": 0, "max_tokens": 5, "media_io_kwargs": {"video": {"num_frames": 4}}}
        joined = f"data:video/jpeg;base64,{encode_video_base64(frames, 'PNG')}"
        for part in (video_part(joined), {"type": "video", "video": [data_url(saved(frame)) for frame in frames]}):
            chat = server.answer(route, messages=[user(part, "What?")], **fields)
            assert chat["choices"][0]["message"]["content"] == wanted.text
            assert chat["usage"]["prompt_tokens"] == wanted.input_token_len
        refused = server.post(route, messages=[user(video_part([str(tmp_path / "closed.png")]))])
        assert (refused.status_code, "not in a folder" in refused.text) == (400, True)
        refused = server.post(route, messages=[user("What?")], media_io_kwargs={"video": {"num_frames": 0}})
        assert (refused.status_code, refused.json()["error"]["param"]) == (400, "media_io_kwargs")
