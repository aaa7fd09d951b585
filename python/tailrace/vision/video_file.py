"""Reads a video's file with PyAV. Its packets are listed first, so that only those which a frame needs are decoded."""

import array
import contextlib
import functools
import io
import itertools
import math
import struct
import threading
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import av
import numpy as np
from PIL import Image

from tailrace._core import default_thread_count
from tailrace.vision.decoding import working_on
from tailrace.vision.sources import ImageError, describe
from tailrace.vision.video_limits import MOST_FRAME_PIXELS, check_decoding, check_frame_size, check_length

# FFmpeg also reads playlists and scripts, which would open other files and addresses.
_CONTAINERS = ("mov", "matroska", "avi", "flv", "mpegts", "gif")
_CONTAINER_NAMES = "MP4, MOV, WebM, MKV, AVI, FLV, MPEG-TS and GIF"
# Its other decoders are little tried on strangers' files.
_DECODERS = (
    *("h264", "hevc", "libdav1d", "vp8", "vp9", "mpeg4", "msmpeg4", "mpeg2video", "mpeg1video", "h263", "flv"),
    *("mjpeg", "prores", "ffv1", "gif"),
)
_ONLY_OUR_BYTES = {
    "format_whitelist": ",".join(_CONTAINERS),
    "codec_whitelist": ",".join(_DECODERS),
    "protocol_whitelist": "none",
    "max_streams": "64",
}
# A stream may change its size after the header. Decoders count their padding too.
_BOUNDED = {"max_pixels": str(MOST_FRAME_PIXELS * 9 // 8)}
_PACKETS_A_FRAME = 4  # Sound and subtitles have their own.
_MOST_REORDERING = 16
_LEAST_VARIABLE_RATE = 15
_DAMAGED = "it is cut off or damaged ({}); save or download it again"
_DECODER_THREADS = min(4, default_thread_count())
# For the whole process. A decoder keeps many frames, and may run for minutes, so images do not wait for these.
_decoders = threading.BoundedSemaphore(max(2, default_thread_count() // 2))


class VideoFile:
    """Frame `i` is the one on show at `i / rate` seconds, so a file of variable rate reads as one of a steady rate."""

    count: int
    _packets: Any
    _times: Any

    def __init__(self, source: object, data: bytes) -> None:
        self._source, self._data, self.file_bytes = source, data, len(data)
        with self._explained():
            with self._opened() as (container, stream):
                self._stored_pixels = stream.codec_context.width * stream.codec_context.height
                self._may_refresh = stream.codec_context.name == "h264"
                self._list_packets(container, stream)
                stretch = stream.sample_aspect_ratio or 1
            # Only a decoded frame tells how it is to be turned.
            with working_on(self._stored_pixels):
                [first] = self._decoded(np.zeros(1, int))
            self._turns = _turns(first)
            size = max(round(first.width * stretch), 1), first.height
            self.size = size[::-1] if Image.Transpose.TRANSPOSE in self._turns else size

    def frames(self, indices: Sequence[int]) -> Generator[Image.Image, None, None]:
        """Upright, and one at a time. The indices are in order."""
        ranks = self._on_show(np.asarray(indices))
        with self._explained(), _decoders, contextlib.closing(self._decoded(ranks)) as decoded:
            for frame in decoded:
                image = Image.fromarray(frame.to_ndarray(format="rgb24"))
                for turn in self._turns:
                    image = image.transpose(turn)
                yield image

    def _on_show(self, indices: Any) -> Any:
        # A quarter of a frame later, since files round their times. The last picture counts, however brief it is.
        ranks = np.searchsorted(self._times, (indices + 0.25) / self.rate, "right") - 1
        return np.where(indices == self.count - 1, len(self._times) - 1, ranks)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        try:
            container = _open(self._data)
        except (av.FFmpegError, OSError, ValueError) as error:
            raise ImageError(
                f"it is cut off, or in none of the formats {_CONTAINER_NAMES}: its {len(self._data):,} bytes begin "
                f"{self._data[:12]!r}; save it again as MP4"
            ) from error
        with container:
            # A song's cover is stored as a video of one frame.
            streams = [
                one for one in container.streams.video if av.stream.Disposition.attached_pic not in one.disposition
            ]
            if not streams:
                raise ImageError("it has no video track, and sound is not read; send a file with pictures")
            stream = streams[0]
            codec = stream.codec_context
            if codec is None or codec.name not in _DECODERS:
                raise ImageError(f"its codec, {codec.name if codec else 'an unknown one'}, is not read; use H.264")
            check_frame_size(codec.width, codec.height)
            codec.options, codec.thread_count, codec.thread_type = dict(_BOUNDED), _DECODER_THREADS, "AUTO"
            yield container, stream

    def _list_packets(self, container: Any, stream: Any) -> None:
        unit = float(stream.time_base)
        declared = stream.duration * unit if stream.duration else (container.duration or 0) / av.time_base
        check_length(stream.frames, 0)  # Matroska declares when it ends, and a segment of a recording starts late.
        starts, ends, keys, hidden = array.array("d"), array.array("d"), array.array("q"), array.array("q")
        sound_end, is_cut = 0.0, False
        for count, packet in enumerate(container.demux()):
            stamp = packet.dts if packet.pts is None else packet.pts
            if packet.stream_index != stream.index or not packet.size:
                check_length(count // _PACKETS_A_FRAME, 0)
                if stamp is not None:
                    sound_end = max(sound_end, (stamp + (packet.duration or 0)) * float(packet.time_base))
                continue
            if packet.is_keyframe:
                keys.append(len(starts))
            if packet.is_discard:  # An edit list has trimmed it, but later frames may refer to it.
                hidden.append(len(starts))
            starts.append((ends[-1] if ends else 0) if stamp is None else stamp * unit)
            ends.append(starts[-1] + (packet.duration or 0) * unit)
            is_cut = packet.is_corrupt
            check_length(len(starts), 0)
        if is_cut or not starts:
            raise ImageError(_DAMAGED.format("its last frame is missing"))
        self._order(np.array(starts), np.array(keys or [0]), np.array(hidden, int))
        # AVI does not store when a B-frame is shown. Only the decoder's order tells.
        self._is_counted = (
            container.format.name == "avi" and stream.codec_context.has_b_frames and bool((np.diff(starts) > 0).all())
        )
        span = self._times[-1]
        last = ends[self._packets[-1]] - starts[self._packets[-1]]
        seconds = span + (last or span / max(self.count - 1, 1) or 1)
        check_length(self.count, seconds)
        if declared - (max(max(ends), sound_end) - min(min(starts), 0)) > max(0.5, 2 * seconds / self.count):
            raise ImageError(_DAMAGED.format(f"it ends after {seconds:.1f} of its {declared:.1f} seconds"))
        # The header's own figure is exact, where it is true.
        stated = float(stream.average_rate or 0)
        self.rate = stated if abs(stated * seconds - self.count) < 0.25 else float(self.count / seconds)
        # A screen recorder stores a frame only when the picture changes, and the mean rate would pass over some.
        every = np.arange(self.count)
        if self.rate < _LEAST_VARIABLE_RATE and (self._on_show(every) != every).any():
            self.count = math.ceil(seconds * _LEAST_VARIABLE_RATE)
            self.rate = float(self.count / seconds)

    def _order(self, starts: Any, keys: Any, hidden: Any) -> None:
        """Packets are numbered as they are stored. A frame's rank is its place in the order of showing."""
        if (np.diff(starts[keys]) < 0).any():
            raise ImageError("its times start again partway, as when files are joined; save it again as MP4")
        is_shown = (np.arange(len(starts)) >= keys[0]) & (starts >= starts[keys[0]])
        is_shown[hidden] = False
        shown = np.flatnonzero(is_shown)
        if not len(shown):
            raise ImageError(_DAMAGED.format("it shows no frame"))
        self.count = len(shown)
        self._packets = shown[np.argsort(starts[shown], kind="stable")]
        self._times = starts[self._packets] - starts[self._packets[0]]
        self._ranks = np.full(len(starts), -1)
        self._ranks[self._packets] = np.arange(self.count)
        # A frame that is stored after a keyframe but shown before it needs the keyframe before.
        earlier = np.searchsorted(starts[keys], starts[self._packets], "right")
        self._groups = np.minimum(earlier, np.searchsorted(keys, self._packets, "right")) - 1
        self._keys = np.append(keys, len(starts) - 1)

    def _runs(self, ranks: Any, is_wide: bool) -> list[range]:
        """The packets that those frames need. Each run starts at a keyframe, and a wide one has two groups more."""
        runs: list[range] = []
        reach = 2 * is_wide
        groups = np.maximum(self._groups[ranks] - reach, 0)
        lasts = np.minimum(self._packets[ranks] + _MOST_REORDERING * self._is_counted, len(self._ranks) - 1)
        lasts = np.maximum(lasts, self._keys.take(groups + reach, mode="clip"))
        for key, packet in sorted(zip(self._keys[groups], lasts, strict=True)):
            if runs and key <= runs[-1].stop:
                runs[-1] = range(runs[-1].start, max(runs[-1].stop, packet + 1))
            else:
                runs.append(range(key, packet + 1))
        return runs

    def _decoded(self, ranks: Any, is_wide: bool = False) -> Generator[Any, None, None]:
        """Some packets hold no frame of their own, and a neighbour stands in for those."""
        runs, done, frame = self._runs(ranks, is_wide), 0, None
        # With intra refresh, a "keyframe" gives no frame. It only begins a picture that is whole a group or two later.
        may_widen = self._may_refresh and not is_wide
        check_decoding(packets := sum(map(len, runs)), self._stored_pixels)
        with contextlib.closing(self._all_decoded(runs)) as decoded:
            for rank, frame in decoded:
                check_decoding(packets, frame.width * frame.height)  # The frames may grow.
                if may_widen and done < len(ranks) and ranks[done] < rank:
                    break
                while done < len(ranks) and ranks[done] <= rank:
                    if frame.is_corrupt:
                        raise ImageError(_DAMAGED.format(f"at {self._times[ranks[done]]:.1f} seconds"))
                    done += 1
                    yield frame
        if may_widen and done < len(ranks):
            yield from self._decoded(ranks[done:], is_wide=True)
        elif frame is None:
            raise ImageError(_DAMAGED.format("no frame can be decoded"))
        else:
            yield from itertools.repeat(frame, len(ranks) - done)

    def _all_decoded(self, runs: list[range]) -> Generator[tuple[int, Any], None, None]:
        """Each frame with its rank. Reading past packets is cheap, and unlike seeking it is exact."""
        with self._opened() as (container, stream):
            packets, codec, place = (one for one in container.demux(stream) if one.size), stream.codec_context, 0
            for run in runs:
                own = itertools.islice(packets, run.start - place, run.stop - place)
                frames = _decode_run(codec, own, self._ranks[run.start : run.stop])
                for counted, frame in enumerate(frames, self._ranks[run.start]):
                    yield counted if self._is_counted or frame.pts is None else frame.pts, frame
                place = run.stop

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # PyAV raises Python's own errors too.
            cause = error if isinstance(error, ImageError) else _DAMAGED.format(getattr(error, "strerror", error))
            raise ImageError(f"{describe(self._source)} cannot be loaded: {cause}") from error


def _open(data: bytes) -> Any:
    opener: Any = functools.partial(av.open, container_options=_ONLY_OUR_BYTES, options=_BOUNDED)
    try:
        return opener(io.BytesIO(data))
    except UnicodeDecodeError:  # Older releases of PyAV refuse a title that is not UTF-8.
        return opener(io.BytesIO(data), metadata_errors="replace")


def _decode_run(codec: Any, packets: Iterator[Any], ranks: Any) -> Iterator[Any]:
    for packet, rank in zip(packets, ranks, strict=True):
        packet.pts = int(rank)  # Its frame keeps this.
        yield from codec.decode(packet)
    yield from codec.decode(None)
    codec.flush_buffers()


def _turns(frame: Any) -> list[Image.Transpose]:
    """From the display matrix, which may mirror the picture as well as rotate it."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return []
    across, x_to_y, _, y_to_x, down = struct.unpack_from("5i", bytes(matrix))
    is_on_side = abs(x_to_y) > abs(across)
    if is_on_side:
        across, down = y_to_x, x_to_y
    needed = {
        Image.Transpose.TRANSPOSE: is_on_side,
        Image.Transpose.FLIP_LEFT_RIGHT: across < 0,
        Image.Transpose.FLIP_TOP_BOTTOM: down < 0,
    }
    return [turn for turn, is_needed in needed.items() if is_needed]
