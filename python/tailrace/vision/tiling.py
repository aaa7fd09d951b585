"""Each family's way of resizing an image to whole tiles, and of laying those out in the prompt.

The engine does the rest: cutting, normalising, and XComposer's global view, which is resized in floats.
"""

import abc
import math
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from tailrace._core import CheckpointError, InvalidArgumentError, VisionInfo
from tailrace._log import notice
from tailrace.text.content import ImagePart, PixelOptions
from tailrace.vision.processors import (
    GEMMA4_TYPES,
    QWEN_TYPES,
    InternVlProcessor,
    QwenVideoProcessor,
    read_gemma3_processor,
    read_gemma4_processor,
    read_internvl_processor,
    read_pixtral_processor,
    read_qwen_processor,
    read_qwen_video_processor,
    read_smolvlm_processor,
)
from tailrace.vision.resizing import resized

if TYPE_CHECKING:
    from PIL.Image import Image

Size = tuple[int, int]  # Across, then down.
Layout: TypeAlias = "list[str | Image]"
Plan = list[str | Size]  # A layout with each picture's size in tiles in place of its pixels.

# Pillow's numbers for its filters.
_BILINEAR, _BICUBIC = 2, 3
_LONGEST_SHAPE = 200
_BUDGET_TILE_PIXELS = 448 * 448  # What `max_dynamic_patch` counts in, for a model that takes an image whole.


class TooManyRowsError(InvalidArgumentError):
    def __init__(
        self, rows: int, session_len: int, option: str, with_text: bool = False, media: str = "images"
    ) -> None:
        super().__init__(
            f"the prompt is too long for the context length: its {'text and ' * with_text}{media} take at least "
            f"{rows} tokens, but session_len is {session_len}; send fewer, lower their {option}, or raise session_len"
        )
        self.rows = rows


class Tiling(abc.ABC):
    placeholder = "<image>"  # The authors' own.
    video_placeholder = "<|vision_start|><|video_pad|><|vision_end|>"
    # Or why there can be no video.
    video_processor: QwenVideoProcessor | str = "this model reads only text and images; use one of Qwen's vision models"
    after_image = ""  # Follows an image that no placeholder has placed.
    budget_option = "max_dynamic_patch"
    line_break = ""  # A token between the lines of a picture's rows.
    _options: tuple[str, ...] = ()  # Those that it takes besides max_dynamic_patch.
    _resample = _BICUBIC

    def __init__(self, vision: VisionInfo) -> None:
        self.vision = vision
        self._tile = vision.tile_size

    @abc.abstractmethod
    def plan(self, size: Size, part: ImagePart, several: bool) -> Plan:
        """What `lay_out` gives for an image of that size."""

    def lay_out(self, image: "Image", part: ImagePart, several: bool) -> Layout:
        """What takes the image's place: texts, and pictures of whole tiles. `several`: the prompt has other images."""
        plan = self.plan(image.size, part, several)
        return [piece if isinstance(piece, str) else self._resized(image, piece) for piece in plan]

    def check(self, part: ImagePart) -> None:
        """Refuses options that mean nothing to this model."""
        gemmas = {"max_soft_tokens": part.max_soft_tokens, "do_pan_and_scan": part.do_pan_and_scan}
        for name, value in (part.pixels._asdict() | gemmas).items():
            if value and name not in self._options:
                raise InvalidArgumentError(f"an image has {name}, which this model lacks; use {self.budget_option}")

    def _resized(self, image: "Image", grid: Size) -> "Image":
        return resized(image, (grid[0] * self._tile, grid[1] * self._tile), self._resample)


class _XComposerVl(Tiling):
    placeholder = "<ImageHere>"

    def plan(self, size: Size, part: ImagePart, several: bool) -> Plan:
        return [(1, 1)]


class _XComposer4khd(Tiling):
    """The long side fills its tiles, and the short one is padded with white."""

    placeholder = "<ImageHere>"

    def plan(self, size: Size, part: ImagePart, several: bool) -> Plan:
        long, short = (math.ceil(side / self._tile) for side in self._fitted((max(size), min(size)), part, several))
        return [(short, long) if size[0] < size[1] else (long, short)]

    def lay_out(self, image: "Image", part: ImagePart, several: bool) -> Layout:
        from PIL import Image

        # Pillow rounds between its two passes, so resizing an upright image as it stands gives other pixels.
        upright = image.width < image.height
        lying = image.transpose(Image.Transpose.TRANSPOSE) if upright else image
        width, height = self._fitted(lying.size, part, several)
        padding = -height % self._tile
        above = self._padding_above(padding)
        page = resized(lying, (width, height), _BILINEAR, (above, padding - above))
        return [page.transpose(Image.Transpose.TRANSPOSE) if upright else page]

    def _fitted(self, lying: Size, part: ImagePart, several: bool) -> Size:
        width = self._tiles_across(lying, part.most_tiles, several) * self._tile
        return width, max(_short_side(lying, width), 1)

    def _tiles_across(self, size: Size, most_tiles: int | None, several: bool) -> int:
        ratio, budget = size[0] / size[1], most_tiles or 25
        return max(count for count in range(1, budget + 1) if count * math.ceil(count / ratio) <= budget)

    def _padding_above(self, padding: int) -> int:
        return padding // 2


class _XComposer2d5(_XComposer4khd):
    """It does not enlarge a small image to fill the budget."""

    def _tiles_across(self, size: Size, most_tiles: int | None, several: bool) -> int:
        allowed = super()._tiles_across(size, most_tiles or (6 if several else 24), several)
        return min(allowed, math.ceil(size[0] / self._tile))

    def _padding_above(self, padding: int) -> int:
        return 0


class _InternVl(Tiling):
    """The image is stretched over the grid that is nearest its shape, and a thumbnail follows."""

    after_image = "\n"

    def __init__(self, vision: VisionInfo, processor: InternVlProcessor | None = None) -> None:
        """The authors' layout has no processor: its config tells all."""
        super().__init__(vision)
        self._thumbnail = vision.use_thumbnail or processor is not None
        self._least, self._most, self._resample = processor or (
            vision.min_dynamic_patch,
            vision.max_dynamic_patch,
            _BICUBIC,
        )
        if processor:
            self.placeholder = "<IMG_CONTEXT>"

    def plan(self, size: Size, part: ImagePart, several: bool) -> Plan:
        grid = self._nearest_grid(size, part.most_tiles or self._most)
        return ["<img>", grid, *[(1, 1)] * (self._thumbnail and grid != (1, 1)), "</img>"]

    def _nearest_grid(self, size: Size, most: int) -> Size:
        best, least = (1, 1), math.inf
        for count in range(min(self._least, most), most + 1):
            half_filled = 2 * size[0] * size[1] > count * self._tile**2
            for grid in ((across, count // across) for across in range(1, count + 1) if count % across == 0):
                miss = abs(size[0] / size[1] - grid[0] / grid[1])
                if miss < least or (miss == least and half_filled):
                    best, least = grid, miss
        return best


class _SmolVlm(Tiling):
    """The processor resizes twice: to a fixed long side, and then up to whole tiles. Each tile is labelled."""

    _MOST_ON_A_SIDE = 6  # The tokenizer has no label for a further row or column.
    _BORDER = "<fake_token_around_image>"

    def __init__(self, vision: VisionInfo, folder: Path) -> None:
        super().__init__(vision)
        edge, self._splits, self._resample = read_smolvlm_processor(folder)
        self._edge = min(edge or 4 * self._tile, self._MOST_ON_A_SIDE * self._tile)

    def plan(self, size: Size, part: ImagePart, several: bool) -> Plan:
        _, (columns, rows) = self._sizes_within(size, part.most_tiles)
        plan: Plan = []
        if (columns, rows) != (1, 1):
            for row in range(1, rows + 1):
                for column in range(1, columns + 1):
                    plan += [f"{self._BORDER}<row_{row}_col_{column}>", (1, 1)]
                plan.append("\n")
            plan.append("\n")
        return [*plan, f"{self._BORDER}<global-img>", (1, 1), self._BORDER]

    def lay_out(self, image: "Image", part: ImagePart, several: bool) -> Layout:
        size, grid = self._sizes_within(image.size, part.most_tiles)
        whole, side = self._resized(resized(image, size, self._resample), grid), self._tile
        corners = [(left, top) for top in range(0, whole.height, side) for left in range(0, whole.width, side)]
        tiles = [whole.crop((left, top, left + side, top + side)) for left, top in corners if grid != (1, 1)]
        pictures = iter([*tiles, self._resized(whole, (1, 1))])
        return [piece if isinstance(piece, str) else next(pictures) for piece in self.plan(image.size, part, several)]

    def _sizes_within(self, size: Size, most_tiles: int | None) -> tuple[Size, Size]:
        first, grid = self._sizes(size, self._edge)
        while most_tiles and math.prod(grid) > most_tiles:
            first, grid = self._sizes(size, (max(grid) - 1) * self._tile)
        return first, grid

    def _sizes(self, size: Size, edge: int) -> tuple[Size, Size]:
        """Of the first resizing in pixels, and of the second in tiles."""
        short = _short_side(size, edge)
        short = max(short + short % 2, 1)
        first = (edge, short) if size[0] >= size[1] else (short, edge)
        if not self._splits:
            return first, (1, 1)
        long_tiles = math.ceil(max(first) / self._tile)
        short_tiles = max(math.ceil(_short_side(first, long_tiles * self._tile) / self._tile), 1)
        return first, (long_tiles, short_tiles) if first[0] >= first[1] else (short_tiles, long_tiles)


class _QwenVl(Tiling):
    """A tile is one token, so an image keeps nearly its own size and shape, within bounds on its area."""

    placeholder = "<|vision_start|><|image_pad|><|vision_end|>"
    budget_option = "max_pixels"
    _options = PixelOptions._fields

    def __init__(self, vision: VisionInfo, folder: Path, family: str, session_len: int) -> None:
        super().__init__(vision)
        self._least, self._most, self._resample = read_qwen_processor(folder, family)
        try:
            self.video_processor = read_qwen_video_processor(folder, family)
        except CheckpointError as error:  # Those who send no video need not mend it.
            self.video_processor = str(error)
        self._session_len = session_len
        room = vision.max_picture_tiles * self._tile**2
        if 0 < vision.max_picture_tiles < session_len and room < self._most:
            notice(
                f"images are shrunk to {room} pixels, all that the tower's memory holds; the model allows {self._most}"
            )
            self._most = room

    def plan(self, size: Size, part: ImagePart, several: bool) -> Plan:
        grid = self._grid(size, part.pixels, part.most_tiles)
        if (tiles := math.prod(grid)) >= self._session_len:  # An option may ask for billions.
            raise TooManyRowsError(tiles, self._session_len, self.budget_option)
        if 0 < (room := self.vision.max_picture_tiles) < tiles:
            raise InvalidArgumentError(
                f"an image has {tiles} tiles, but the memory set aside for one image holds {room}. Lower max_pixels "
                f"to {room * self._tile**2} or less"
            )
        return ["<|vision_start|>", grid, "<|vision_end|>"]

    def _grid(self, size: Size, options: PixelOptions, most_tiles: int | None) -> Size:
        size = options.resized_width or size[0], options.resized_height or size[1]
        check_shape(size, "an image")
        most = options.max_pixels or max(self._most, options.min_pixels or 0)
        if most_tiles:
            most = min(most, most_tiles * _BUDGET_TILE_PIXELS)
        return grid_within(size, self._tile, min(options.min_pixels or self._least, most), most)


class _Gemma3(Tiling):
    """An image is one tile. With pan and scan, crops along its long side follow."""

    placeholder = "<start_of_image>"
    _options = ("do_pan_and_scan",)

    def __init__(self, vision: VisionInfo, folder: Path) -> None:
        super().__init__(vision)
        self._processor = read_gemma3_processor(folder)
        self._resample = self._processor.resample

    def plan(self, size: Size, part: ImagePart, several: bool) -> Plan:
        tile: Plan = ["\n\n<start_of_image>", (1, 1), "<end_of_image>\n\n"]
        if not (crops := self._crops(size, part)):
            return tile
        lead = ["Here is the original image ", *tile, " and here are some crops to help you see better "]
        return [*lead, *tile, *[" ", *tile] * (len(crops) - 1)]

    def lay_out(self, image: "Image", part: ImagePart, several: bool) -> Layout:
        views = iter([image, *map(image.crop, self._crops(image.size, part))])
        plan = self.plan(image.size, part, several)
        return [piece if isinstance(piece, str) else self._resized(next(views), piece) for piece in plan]

    def _crops(self, size: Size, part: ImagePart) -> list[tuple[int, int, int, int]]:
        usual, least_side, most, least_ratio, _ = self._processor
        long, short = max(size), min(size)
        if not (usual if part.do_pan_and_scan is None else part.do_pan_and_scan) or long / short < least_ratio:
            return []
        count = min(max(min(int(long / short + 0.5), long // least_side), 2), most, part.most_tiles or most)
        step = math.ceil(long / count)
        if min(step, short) < least_side or part.most_tiles == 1:
            return []
        runs = [(start, min(start + step, long)) for start in range(0, long, step)]
        return [(start, 0, end, short) if size[0] >= size[1] else (0, start, short, end) for start, end in runs]


class _Gemma4(Tiling):
    """A tile is one token. An image keeps its shape, and is shrunk or enlarged to nearly fill a budget of those."""

    placeholder = "<|image|>"
    video_processor = "Tailrace lacks Gemma 4's video; send frames as images, with a max_soft_tokens of 70"
    budget_option = "max_soft_tokens"
    _options = ("max_soft_tokens",)

    def __init__(self, vision: VisionInfo, folder: Path) -> None:
        super().__init__(vision)
        self._usual_tokens, self._resample = read_gemma4_processor(folder)

    def plan(self, size: Size, part: ImagePart, several: bool) -> Plan:
        tokens = int(part.max_soft_tokens or self._usual_tokens)
        if part.most_tiles:
            tokens = min(tokens, max(part.most_tiles * _BUDGET_TILE_PIXELS // self._tile**2, 1))
        scale = math.sqrt(tokens * self._tile**2 / math.prod(size))
        across, down = (math.floor(scale * side / self._tile) for side in size)
        if min(across, down) == 0:
            line = min(max(size) // min(size), tokens)
            across, down = (line, 1) if down == 0 else (1, line)
        if 0 < (room := self.vision.max_picture_tiles) < across * down:
            raise InvalidArgumentError(
                f"an image has {across * down} tokens, but the memory set aside for one image holds {room}; lower "
                "max_soft_tokens, or raise session_len"
            )
        return ["<|image>", (across, down), "<image|>"]


class _Pixtral(Tiling):
    """A tile is one token. A large image is shrunk to fit a box, and then any is stretched to whole tiles."""

    placeholder = "[IMG]"
    line_break = "[IMG_BREAK]"
    budget_option = "max_pixels"
    _options = ("max_pixels",)

    def __init__(self, vision: VisionInfo, folder: Path) -> None:
        super().__init__(vision)
        self._width, self._height, self._resample = read_pixtral_processor(folder)

    def plan(self, size: Size, part: ImagePart, several: bool) -> Plan:
        excess = max(size[0] / self._width, size[1] / self._height, 1)
        across, down = (max(math.ceil(math.floor(side / excess) / self._tile), 1) for side in size)
        most = min(part.pixels.max_pixels or math.inf, (part.most_tiles or math.inf) * _BUDGET_TILE_PIXELS)
        across, down = grid_within((across * self._tile, down * self._tile), self._tile, 0, most)
        return [(across, down), "[IMG_END]"]


def check_shape(size: Size, subject: str) -> None:
    if max(size) > _LONGEST_SHAPE * min(size):
        raise InvalidArgumentError(
            f"{subject} is {size[0]} x {size[1]} pixels, but this model takes none over {_LONGEST_SHAPE} times as long "
            "as it is broad; crop or pad it"
        )


def grid_within(size: Size, tile: int, least: float, most: float, frames: int = 1) -> Size:
    """The bounds are on all the frames' pixels. With the order of Qwen's processors, as rounding decides a tile."""
    across, down = (round(side / tile) for side in size)
    pixels, given = frames * across * down * tile**2, frames * math.prod(size)
    if pixels > most:
        across, down = (max(math.floor(side / math.sqrt(given / most) / tile), 1) for side in size)
    elif pixels < least:
        across, down = (math.ceil(side * math.sqrt(least / given) / tile) for side in size)
    return across, down


def _short_side(size: Size, long_side: int) -> int:
    """With the authors' own divisions, as their rounding decides a pixel."""
    aspect = size[0] / size[1]
    return int(long_side / aspect if size[0] >= size[1] else long_side * aspect)


def tiling_for(family: str, variant: str, vision: VisionInfo, folder: Path, session_len: int) -> Tiling:
    if family in QWEN_TYPES:
        return _QwenVl(vision, folder, family, session_len)
    if family in ("internvl", "interns1"):
        return _InternVl(vision, read_internvl_processor(folder))
    if family == "smolvlm":
        return _SmolVlm(vision, folder)
    if family == "gemma3":
        return _Gemma3(vision, folder)
    if family in GEMMA4_TYPES:
        return _Gemma4(vision, folder)
    if family == "mistral3":
        return _Pixtral(vision, folder)
    if family == "internvl2":
        return _InternVl(vision)
    if variant == "vl":
        return _XComposerVl(vision)
    return _XComposer4khd(vision) if variant == "4khd" else _XComposer2d5(vision)
