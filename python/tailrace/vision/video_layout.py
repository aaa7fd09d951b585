"""Which of a video's frames Qwen's models see, at what size, and how they are laid out in the prompt.

The arithmetic keeps the order of transformers' processors, as their rounding decides a frame or a tile.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tailrace._core import InvalidArgumentError, Picture, VisionInfo
from tailrace.text.content import VideoOptions
from tailrace.vision.clips import USUAL_FPS, Clip, FrameList
from tailrace.vision.processors import QwenVideoProcessor
from tailrace.vision.tiling import Size, check_shape, grid_within
from tailrace.vision.video_limits import MOST_SAMPLED_FRAMES

if TYPE_CHECKING:
    from PIL.Image import Image

_START, _END = "<|vision_start|>", "<|vision_end|>"


class VideoPlan(NamedTuple):
    indices: list[int]  # The last is repeated to fill its temporal patch.
    grid: Size
    ticks: list[int | None]  # For each temporal patch, as `Picture` takes them.
    texts: list[str]  # Before each temporal patch, and after the last.


class VideoLayout:
    def __init__(self, vision: VisionInfo, processor: QwenVideoProcessor, session_len: int) -> None:
        self._vision, self._processor = vision, processor
        self._tile, self._depth = vision.tile_size, vision.frames
        # Unless the context is the tighter limit, which has its own error.
        self._room = vision.max_picture_tiles if 0 < vision.max_picture_tiles < session_len else math.inf

    def plan(self, clip: Clip, options: VideoOptions) -> VideoPlan:
        sampled = self._sample(clip, options)
        indices = sampled + sampled[-1:] * (-len(sampled) % self._depth)
        grid = self._grid(clip.size, len(sampled), len(indices), options)
        patches = len(indices) // self._depth
        if self._processor.is_qwen3:
            times = [index / clip.rate for index in indices]
            ends = zip(times[:: self._depth], times[self._depth - 1 :: self._depth], strict=True)
            labels = [f"<{(first + last) / 2:.1f} seconds>{_START}" for first, last in ends]
            return VideoPlan(indices, grid, [None] * patches, [labels[0], *(_END + one for one in labels[1:]), _END])
        seconds = np.float32(self._depth / (len(sampled) / clip.count * clip.rate))
        step = np.float32(self._vision.ticks_per_second) * seconds if self._vision.ticks_per_second else np.float32(1)
        ticks = [None, *(int(np.float32(patch) * step) for patch in range(1, patches))]
        return VideoPlan(indices, grid, ticks, [_START, *[""] * (patches - 1), _END])

    def pictures(self, clip: Clip, plan: VideoPlan) -> Iterator[Picture]:
        """One for each temporal patch. A frame is shrunk before the next is decoded."""
        size = plan.grid[0] * self._tile, plan.grid[1] * self._tile

        def resized(frame: "Image") -> "Image":
            return frame.resize(size, self._processor.resample)

        with contextlib.closing(clip.frames(plan.indices)) as frames:
            for tick in plan.ticks:
                own = [np.asarray(resized(frame)) for frame in itertools.islice(frames, self._depth)]
                yield Picture(np.concatenate(own), self._depth, tick)

    def _sample(self, clip: Clip, options: VideoOptions) -> list[int]:
        total, depth, usual = clip.count, self._depth, self._processor
        is_sampled = isinstance(clip, FrameList)
        asked = options.num_frames or (None if options.fps or is_sampled else usual.num_frames)
        most = options.max_frames or max(usual.max_frames, asked or 0, options.min_frames or 0)
        most = min(most, total, MOST_SAMPLED_FRAMES)
        if is_sampled and min(asked or total, most) == total:
            return list(range(total))
        count = most
        if not is_sampled and (options.fps or not asked):
            timed = int(total / clip.rate * (options.fps or usual.fps or USUAL_FPS))
            count = min(max(timed, options.min_frames or usual.min_frames), most)
        if usual.is_qwen3:
            return [int(index) for index in np.linspace(0, total - 1, min(count, asked or count)).round()]
        count = max(min(count // depth, round(asked / depth) if asked else count) * depth, 1)
        return [int(np.float32(place * (total / count))) for place in range(count)]

    def _grid(self, size: Size, sampled: int, frames: int, options: VideoOptions) -> Size:
        width, height = options.resized_width or size[0], options.resized_height or size[1]
        if self._processor.is_qwen3 and min(width, height) < self._tile:
            growth = self._tile / min(width, height)
            width, height = int(width * growth), int(height * growth)
        check_shape((width, height), "a video")
        grid = grid_within((width, height), self._tile, *self._bounds(sampled, frames, options), frames)
        if math.prod(grid) > self._room:
            raise InvalidArgumentError(
                f"a video's frame has {math.prod(grid)} tiles, but the memory set aside for one holds {self._room}. "
                f"Lower max_pixels to {self._room * self._tile**2} or less"
            )
        return grid

    def _bounds(self, sampled: int, frames: int, options: VideoOptions) -> tuple[float, float]:
        """On the pixels of all the frames together. Qwen3's processor bounds those, and Qwen2's a frame's."""
        usual, tile_pixels = self._processor, self._tile**2
        least = options.shortest_edge or usual.shortest_edge
        edge = options.longest_edge or max(usual.longest_edge, least)
        video_most: float = edge if usual.is_qwen3 else math.inf
        frame_most: float = math.inf if usual.is_qwen3 else edge
        if usual.capped_tokens and usual.is_qwen3:
            video_most = sampled * max(min(usual.capped_tokens * tile_pixels, edge // sampled), int(least * 1.05))
        elif usual.capped_tokens:
            share = int(usual.capped_tokens * tile_pixels * 0.9) * self._depth // sampled
            frame_most = max(min(edge, share), int(least * 1.05))
        floor = frames * (options.min_pixels or 0)
        most = min(
            options.total_pixels * self._depth if options.total_pixels else max(video_most, floor),
            frames * (options.max_pixels or max(min(frame_most, self._room * tile_pixels), options.min_pixels or 0)),
        )
        return min(floor or (least if usual.is_qwen3 else least * frames), most), most
