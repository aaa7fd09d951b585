"""Videos for tests, and what transformers' own processors make of them."""

import contextlib
import functools
import importlib
import io
import sys
from fractions import Fraction
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.image_processing_backends import TorchvisionBackend
from transformers.video_processing_utils import BaseVideoProcessor

from support.images import blotches
from support.vision_checkpoints import add_special_tokens

VIDEO_PAD = "<|video_pad|>"
_TORCHVISION = ["torchvision", "torchvision.transforms", "torchvision.transforms.v2"]


def frames_of(count, size=(96, 64), first_seed=0):
    return [blotches(seed, size) for seed in range(first_seed, first_seed + count)]


def video_part(source, **options):
    return {"type": "video_url", "video_url": {"url": source, **options}}


def with_video_token(folder):
    add_special_tokens(folder, [VIDEO_PAD])
    return folder


def video_file(frames, container="mp4", codec="libx264", rate=10, times=None, prepare=None, muxing=None, **options):
    """`frames` are arrays, `times` their milliseconds, and `options` the encoder's."""
    import av

    file = io.BytesIO()
    with av.open(file, "w", container, container_options=muxing or {}) as output:
        stream = output.add_stream(codec, rate, options={name: str(value) for name, value in options.items()})
        settings = stream.codec_context
        settings.height, settings.width = frames[0].shape[:2]
        settings.pix_fmt = {"gif": "rgb8", "mjpeg": "yuvj420p", "png": "rgb24"}.get(codec, "yuv420p")
        if times:
            settings.time_base = Fraction(1, 1000)
        if prepare:
            prepare(output, stream)
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = times[number] if times else number
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


@functools.cache
def video_processor_class(model_type):
    """Qwen2's module imports torchvision, though only to name a type."""
    if not model_type.startswith("qwen2"):
        return importlib.import_module("transformers.models.qwen3_vl.video_processing_qwen3_vl").Qwen3VLVideoProcessor
    absent = [name for name in (*_TORCHVISION, f"{_TORCHVISION[-1]}.functional") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(absent, mock.MagicMock()))
    try:
        return importlib.import_module("transformers.models.qwen2_vl.video_processing_qwen2_vl").Qwen2VLVideoProcessor
    finally:
        for name in absent:
            del sys.modules[name]


@contextlib.contextmanager
def _without_torchvision():
    """Pillow resizes, as in the image processors. Its values are within 1 of torchvision's, which KL shows."""

    def resize(_, image, size, **__):
        frames = map(Image.fromarray, image.flatten(0, 1).permute(0, 2, 3, 1).numpy())
        resized = np.stack([frame.resize((size.width, size.height), Image.Resampling.BICUBIC) for frame in frames])
        return torch.from_numpy(resized).permute(0, 3, 1, 2).contiguous().unflatten(0, image.shape[:2])

    def normalize(_, image, mean, std, **__):
        return (image - torch.as_tensor(mean)[:, None, None]) / torch.as_tensor(std)[:, None, None]

    with (
        mock.patch.multiple(TorchvisionBackend, resize=resize, normalize=normalize),
        mock.patch.object(BaseVideoProcessor, "convert_to_rgb", lambda _, video: video),
    ):
        yield


def processed(folder, model_type, text, videos, rates, images=None, **options):
    """The model's inputs. Each video is all its frames, at its rate. `options` are the video processor's."""
    kind = {"qwen2_vl": "Qwen2VLProcessor", "qwen2_5_vl": "Qwen2_5_VLProcessor"}.get(model_type, "Qwen3VLProcessor")
    with mock.patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"), _without_torchvision():
        processor = getattr(transformers, kind)(
            image_processor=transformers.Qwen2VLImageProcessorPil.from_pretrained(folder),
            tokenizer=transformers.PreTrainedTokenizerFast.from_pretrained(folder),
            video_processor=video_processor_class(model_type).from_pretrained(folder),
        )
        metadata = [{"total_num_frames": len(video), "fps": rate} for video, rate in zip(videos, rates, strict=True)]
        for fields in metadata:
            fields["frames_indices"] = list(range(fields["total_num_frames"]))
        options = {"do_sample_frames": False, "video_metadata": metadata} | options
        arrays = [np.stack(video) for video in videos]
        return processor(text=[text], images=images, videos=arrays, return_tensors="pt", **options)
