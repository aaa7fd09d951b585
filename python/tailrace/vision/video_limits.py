"""What one video may ask of this process. docs/limits.md states each figure."""

from tailrace.vision.sources import ImageError

MOST_SECONDS = 4 * 3600
MOST_STORED_FRAMES = 2**20
MOST_SAMPLED_FRAMES = 2048
MOST_FRAME_PIXELS = 2**25
MOST_DECODED_PIXELS = 2**37


def check_length(frames: int, seconds: float) -> None:
    if seconds > MOST_SECONDS:
        raise ImageError(f"it lasts {seconds:,.0f} seconds, past the limit of {MOST_SECONDS:,}; send a part of it")
    if frames > MOST_STORED_FRAMES:
        raise ImageError(f"it has more than the limit of {MOST_STORED_FRAMES:,} frames; send a part of it")


def check_frame_size(width: int, height: int) -> None:
    if width * height > MOST_FRAME_PIXELS:
        raise ImageError(f"it has {width} x {height} pixels, past the limit of {MOST_FRAME_PIXELS:,}; shrink it")


def check_decoding(frames: int, pixels: int) -> None:
    if frames * pixels > MOST_DECODED_PIXELS:
        raise ImageError(
            f"reaching the sampled frames would decode {frames:,} frames of {pixels:,} pixels, past the limit of "
            f"{MOST_DECODED_PIXELS:,} pixels in all; shrink it, shorten it or lower max_frames"
        )
