"""The settings of transformers' image and video processors, for the families that are resized by them."""

import math
from pathlib import Path
from typing import Any, NamedTuple

from tailrace._core import CheckpointError
from tailrace._options import BOOLEAN, Rule, instance, integer, number, optional
from tailrace.text.content import SOFT_TOKENS
from tailrace.text.files import read_object, reading

_LANCZOS, _BILINEAR, _BICUBIC = 1, 2, 3
_OBJECT = instance(dict, "an object")
# As the engine has them: the mean, then the deviation.
_CLIP_COLOURS = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_IMAGENET_COLOURS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_SIGLIP_COLOURS = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
_QWEN3_TYPES = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "intern_s2_preview", "interns2_mobius")
QWEN_TYPES = ("qwen2_vl", "qwen2_5_vl", *_QWEN3_TYPES)
GEMMA4_TYPES = ("gemma4", "gemma4_unified")


class QwenProcessor(NamedTuple):
    min_pixels: int
    max_pixels: int
    resample: int


class QwenVideoProcessor(NamedTuple):
    is_qwen3: bool
    shortest_edge: int  # These two are areas: of all the frames together for Qwen3, and of one frame for Qwen2.
    longest_edge: int
    resample: int
    fps: float | None
    num_frames: int | None
    min_frames: int
    max_frames: int
    capped_tokens: int | None  # `max_video_tokens`, under `cap_pixels_per_frame`.


class InternVlProcessor(NamedTuple):
    min_patches: int
    max_patches: int
    resample: int


class SmolVlmProcessor(NamedTuple):
    longest_edge: int | None
    splits: bool
    resample: int


class Gemma3Processor(NamedTuple):
    pans_and_scans: bool
    min_crop_size: int
    max_crops: int
    min_ratio: float
    resample: int


class Gemma4Processor(NamedTuple):
    max_soft_tokens: int
    resample: int


class PixtralProcessor(NamedTuple):
    width: int  # These two are the most pixels.
    height: int
    resample: int


def _only(expected: Any) -> Rule:
    def holds(value: Any, wanted: Any = expected) -> bool:
        if isinstance(wanted, tuple):
            return isinstance(value, list) and len(value) == len(wanted) and all(map(holds, value, wanted))
        if isinstance(wanted, float):
            return isinstance(value, float) and math.isclose(value, wanted, rel_tol=1e-4)
        return bool(value == wanted)

    return Rule(holds, f"{list(expected) if isinstance(expected, tuple) else expected}, which Tailrace runs here")


def _read(
    folder: Path, colours: tuple[tuple[float, ...], ...], rules: dict[str, Rule], medium: str = "image"
) -> dict[str, Any]:
    """transformers 5 nests them in the whole processor's file, and prefers that. Video falls back on the images'."""
    path, section = folder / "processor_config.json", f"{medium}_processor"
    values: dict[str, Any] | None = read_object(path, {section: _OBJECT}).get(section)
    if values is None:
        path = folder / "video_preprocessor_config.json"
        if medium != "video" or not path.exists():
            path = folder / "preprocessor_config.json"
        values = read_object(path, {})
    common = {
        **dict.fromkeys(("do_resize", "do_rescale", "do_normalize"), _only(True)),
        "rescale_factor": _only(1 / 255),
        "image_mean": _only(colours[0]),
        "image_std": _only(colours[1]),
        "resample": integer(0, 5),
    }
    with reading(path):
        for key, rule in (common | rules).items():
            Rule(optional(rule).holds, rule.expected).check(key, values.get(key))
    return {key: value for key, value in values.items() if value is not None}


def _tower_config(folder: Path) -> dict[str, Any]:
    return read_object(folder / "config.json", {"vision_config": _OBJECT}).get("vision_config") or {}


def _read_qwen(folder: Path, model_type: str, medium: str, own_rules: dict[str, Rule]) -> dict[str, Any]:
    pixels, tower = integer(1), _tower_config(folder)
    colours, patch_size = (_SIGLIP_COLOURS, 16) if model_type in _QWEN3_TYPES else (_CLIP_COLOURS, 14)
    rules = {
        "min_pixels": pixels,
        "max_pixels": pixels,
        "size": Rule(
            lambda size: isinstance(size, dict) and all(map(optional(pixels).holds, size.values())),
            "an object of pixel counts",
        ),
        "patch_size": _only(tower.get("patch_size", patch_size)),
        "merge_size": _only(tower.get("spatial_merge_size", 2)),
        "temporal_patch_size": _only(tower.get("temporal_patch_size", 2)),
    }
    return _read(folder, colours, rules | own_rules, medium)


def _qwen_bounds(values: dict[str, Any], least: int, most: int) -> tuple[int, int]:
    size = values.get("size", {})
    return (
        values.get("min_pixels") or size.get("shortest_edge") or size.get("min_pixels") or least,
        values.get("max_pixels") or size.get("longest_edge") or size.get("max_pixels") or most,
    )


def read_qwen_processor(folder: Path, model_type: str) -> QwenProcessor:
    values = _read_qwen(folder, model_type, "image", {})
    return QwenProcessor(*_qwen_bounds(values, 56 * 56, 28 * 28 * 1280), values.get("resample", _BICUBIC))


def read_qwen_video_processor(folder: Path, model_type: str) -> QwenVideoProcessor:
    rules = dict.fromkeys(("num_frames", "min_frames", "max_frames", "max_video_tokens"), integer(1))
    values = _read_qwen(folder, model_type, "video", rules | {"fps": number(0.001), "cap_pixels_per_frame": BOOLEAN})
    is_qwen3 = model_type in _QWEN3_TYPES
    tile_pixels, cap = (32 * 32, 768) if is_qwen3 else (28 * 28, 128000)
    bounds = {"size": values.get("size", {})} if is_qwen3 else values  # Qwen3's reads no other.
    return QwenVideoProcessor(
        is_qwen3,
        *_qwen_bounds(bounds, 128 * tile_pixels, 768 * tile_pixels),
        values.get("resample", _BICUBIC),
        values.get("fps"),
        values.get("num_frames"),
        values.get("min_frames", 4),
        values.get("max_frames", 768),
        values.get("max_video_tokens", cap) if values.get("cap_pixels_per_frame") else None,
    )


def read_internvl_processor(folder: Path) -> InternVlProcessor:
    """InternVL's processor tiles whatever its image processor's `crop_to_patches` says."""
    side = _tower_config(folder).get("image_size", 448)
    side = side[0] if isinstance(side, list) and side else side
    rules = {
        "min_patches": integer(1, 128),
        "max_patches": integer(1, 128),
        "size": _only({"height": side, "width": side}),
    }
    values = _read(folder, _IMAGENET_COLOURS, rules)
    return InternVlProcessor(
        values.get("min_patches", 1), values.get("max_patches", 12), values.get("resample", _BICUBIC)
    )


def read_smolvlm_processor(folder: Path) -> SmolVlmProcessor:
    rules = {
        "size": Rule(
            lambda size: isinstance(size, dict) and integer(1).holds(size.get("longest_edge")),
            'an object with a "longest_edge" in pixels',
        ),
        "max_image_size": _only({"longest_edge": _tower_config(folder).get("image_size", 224)}),
        "do_image_splitting": BOOLEAN,
    }
    values = _read(folder, _SIGLIP_COLOURS, rules)
    edge = values.get("size", {}).get("longest_edge")
    return SmolVlmProcessor(edge, values.get("do_image_splitting", True), values.get("resample", _LANCZOS))


def read_gemma3_processor(folder: Path) -> Gemma3Processor:
    side = _tower_config(folder).get("image_size", 224)
    rules = {
        "size": _only({"height": side, "width": side}),
        "do_pan_and_scan": BOOLEAN,
        "pan_and_scan_min_crop_size": integer(1),
        "pan_and_scan_max_num_crops": integer(1, 128),
        "pan_and_scan_min_ratio_to_activate": number(0),
    }
    values = _read(folder, _SIGLIP_COLOURS, rules)
    return Gemma3Processor(
        values.get("do_pan_and_scan", False),
        values.get("pan_and_scan_min_crop_size", 256),
        values.get("pan_and_scan_max_num_crops", 4),
        values.get("pan_and_scan_min_ratio_to_activate", 1.2),
        values.get("resample", _BILINEAR),
    )


def read_gemma4_processor(folder: Path) -> Gemma4Processor:
    tower = _tower_config(folder)
    rules = {
        "do_normalize": BOOLEAN,  # These colours change nothing.
        "max_soft_tokens": SOFT_TOKENS,
        "patch_size": _only(tower.get("patch_size", 16)),
        "pooling_kernel_size": _only(tower.get("pooling_kernel_size", 3)),
    }
    values = _read(folder, ((0, 0, 0), (1, 1, 1)), rules)
    return Gemma4Processor(values.get("max_soft_tokens", 280), values.get("resample", _BICUBIC))


def read_pixtral_processor(folder: Path) -> PixtralProcessor:
    def sides(size: dict[str, Any]) -> tuple[Any, Any]:
        return size.get("longest_edge") or size.get("width"), size.get("longest_edge") or size.get("height")

    size = Rule(
        lambda size: isinstance(size, dict) and all(map(integer(1, 1 << 16).holds, sides(size))),
        'an object with a "longest_edge" in pixels',
    )
    values = _read(folder, _CLIP_COLOURS, {"size": size, "do_center_crop": _only(False)})
    return PixtralProcessor(*sides(values.get("size", {"longest_edge": 1024})), values.get("resample", _BICUBIC))


def check_processor(folder: Path) -> None:
    """Raises CheckpointError for a setting that we cannot follow, so that it need not wait for the weights."""
    try:
        model_type = read_object(folder / "config.json", {}).get("model_type")
    except CheckpointError:
        return  # The engine explains a damaged config better.
    if model_type in QWEN_TYPES:
        read_qwen_processor(folder, model_type)
    elif model_type in ("internvl", "interns1"):
        read_internvl_processor(folder)
    elif model_type == "idefics3":
        read_smolvlm_processor(folder)
    elif model_type == "gemma3":
        read_gemma3_processor(folder)
    elif model_type in GEMMA4_TYPES:
        read_gemma4_processor(folder)
    elif model_type == "mistral3":
        read_pixtral_processor(folder)
