"""Video files: which frames come out of them, what is refused, and where they may come from."""

import base64
import io
import tracemalloc
import wave
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from support.images import blotches, encode, open_pipeline, saved, user
from support.mock_servers import serving
from support.saved_qwen3_vision import Qwen3Recipe, qwen3_model, write_qwen3
from support.servers import threaded
from support.videos import processed, video_file, video_part, with_video_token
from tailrace.vision import load_video, sources, video_limits
from tailrace.vision.clips import open_clip
from tailrace.vision.sources import ImageError, ImagePolicy

av = pytest.importorskip("av")

TRUSTED = ImagePolicy(trusted=True)
BITS = 12


def numbered(count, side=8):
    """Each frame has its number in black and white stripes, which outlast any codec."""
    bits = (np.arange(count)[:, None] >> np.arange(BITS) & 1).astype(np.uint8) * 255
    return list(np.tile(bits.repeat(side, 1)[:, None, :, None], (1, 8 * side, 1, 3)))


def number_on(frame):
    stripes = np.asarray(frame).reshape(frame.height, BITS, -1).mean((0, 2))
    return int((stripes > 128) @ (1 << np.arange(BITS)))


def numbers_in(data, indices=None):
    clip = open_clip(data, None, TRUSTED)
    return [number_on(frame) for frame in clip.frames(range(clip.count) if indices is None else indices)]


B_FRAMES = {"x264-params": "keyint=12:scenecut=0:bframes=3:b-adapt=0"}
KINDS = {
    "mp4": ("mp4", "libx264", B_FRAMES),
    "open groups": ("mp4", "libx264", {"x264-params": B_FRAMES["x264-params"] + ":open-gop=1:keyint=14"}),
    "fragments": ("mp4", "libx264", {"muxing": {"movflags": "frag_keyframe+empty_moov"}, **B_FRAMES}),
    "hevc": ("mov", "libx265", {"x265-params": "keyint=14:log-level=none:pools=none", "preset": "ultrafast"}),
    "mkv": ("matroska", "libx264", B_FRAMES),
    "webm": ("webm", "libvpx-vp9", {"g": 12, "deadline": "realtime"}),
    "avi": ("avi", "mpeg4", {"g": 12, "bf": 2}),
    "h264 in avi": ("avi", "libx264", B_FRAMES),
    "mjpeg": ("avi", "mjpeg", {}),
    "ts": ("mpegts", "libx264", B_FRAMES),
    "flv": ("flv", "libx264", B_FRAMES),
    "gif": ("gif", "gif", {}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_frame_is_found_by_its_number(kind):
    container, codec, options = KINDS[kind]
    data = video_file(numbered(61), container, codec, **options)
    clip = open_clip(data, None, TRUSTED)
    assert (clip.count, clip.rate, clip.size) == (61, 10, (96, 64))
    assert numbers_in(data) == list(range(61))
    for indices in ([13, 27, 41, 41, 60], [11, 35, 58], [0, 25, 50]):
        assert numbers_in(data, indices) == indices


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_rounded_times_a_variable_rate_and_a_single_frame(container):
    data = video_file(numbered(90), container, rate=Fraction(30000, 1001))
    assert open_clip(data, None, TRUSTED).rate == 30000 / 1001
    assert numbers_in(data) == list(range(90))
    times = [*range(0, 2000, 50), *range(2000, 10000, 1000), 9950]
    data = video_file(numbered(len(times)), container, rate=20, times=times, bf=0)
    clip = open_clip(data, None, TRUSTED)
    rate = clip.rate
    assert 10 <= clip.count / rate <= 11
    indices = list(range(0, clip.count - 1, 3))
    for index, number in zip(indices, numbers_in(data, indices), strict=True):
        assert times[number] - 60 <= 1000 * index / rate < times[number + 1]
    assert numbers_in(video_file(numbered(6)[5:], container), [0, 0]) == [5, 5]


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_a_screen_recording_that_stores_only_changes_is_sampled_at_the_rate_asked_for(container):
    data = video_file(numbered(5), container, rate=30, times=[0, 3000, 10000, 12000, 30000], bf=0)
    frames, _ = load_video(data, num_frames=-1, fps=1)
    assert [number_on(Image.fromarray(frame)) for frame in frames] == [0] * 3 + [1] * 7 + [2] * 2 + [3] * 17 + [4]


@pytest.mark.parametrize("container", ["mp4", "mpegts"])
def test_a_stream_that_is_refreshed_gradually_in_place_of_keyframes(container):
    refreshed = {"x264-params": "keyint=30:intra-refresh=1:scenecut=0", "tune": "zerolatency"}
    data = video_file(numbered(200), container, **refreshed)
    for indices in ([0, 31, 62, 95, 133, 181, 199], [100, 180]):
        assert numbers_in(data, indices) == indices
    if container == "mpegts":  # As a capture that began partway.
        assert numbers_in(data[len(data) // 188 // 2 * 188 :])[-50:] == list(range(150, 200))


def test_a_segment_of_a_long_recording_keeps_its_late_times():
    data = video_file(numbered(30), "matroska", times=[5 * 3600_000 + 100 * number for number in range(30)])
    assert numbers_in(data) == list(range(30))


def test_frames_that_an_edit_list_trims_are_not_counted():
    data = video_file(numbered(30), times=list(range(-500, 2500, 100)), **B_FRAMES)
    assert numbers_in(data) == list(range(5, 30))


@pytest.mark.parametrize(("degrees", "mirrored"), [(90, False), (180, False), (-90, False), (0, True), (90, True)])
def test_a_video_is_turned_upright(degrees, mirrored):
    pixels = np.asarray(blotches(0, (12, 8)).resize((96, 64)))
    data = video_file([pixels], prepare=lambda _, stream: stream.set_display_rotation(degrees, hflip=mirrored), crf=5)
    [found], _ = load_video(data)
    expected = np.rot90(pixels, degrees // 90)[:, :: -1 if mirrored else 1]
    assert np.abs(found - expected.astype(int)).mean() < 5


def test_oblong_pixels_are_made_square():
    def widen(_, stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    assert load_video(video_file(numbered(1), prepare=widen))[0].shape == (1, 64, 144, 3)


def test_a_long_video_costs_only_the_frames_that_are_needed(monkeypatch):
    data = video_file(numbered(2000), preset="ultrafast", g=20, sc_threshold=0)
    monkeypatch.setattr(video_limits, "MOST_DECODED_PIXELS", 100 * 96 * 64)
    tracemalloc.start()
    frames, facts = load_video(data, num_frames=5)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert facts == {"total_num_frames": 2000, "fps": 10, "duration": 200, "frames_indices": [0, 499, 999, 1499, 1999]}
    assert peak < 100 * frames[0].nbytes
    with pytest.raises(ImageError, match=r"would decode \d+ frames .* lower max_frames"):
        load_video(data, num_frames=50)


def add_sound(output, _=None):
    stream = output.add_stream("aac", 8000, layout="mono")
    frame = av.AudioFrame.from_ndarray(np.zeros((1, 40000), np.float32), "fltp", "mono")
    frame.sample_rate, frame.pts = 8000, 0
    output.mux([*stream.encode(frame), *stream.encode()])


def test_a_longer_sound_track_is_no_damage():
    assert numbers_in(video_file(numbered(10), "matroska", prepare=add_sound)) == list(range(10))


def test_a_file_that_cannot_be_read_is_told_with_its_cause():
    noise = [np.asarray(blotches(seed, (96, 64))) for seed in range(40)]
    whole, mkv = video_file(noise), video_file(noise, "matroska")
    fragments = video_file(noise, muxing={"movflags": "frag_keyframe+empty_moov"})
    silence, song = io.BytesIO(), io.BytesIO()
    with av.open(song, "w", "mp4") as output:
        add_sound(output)
    with wave.open(silence, "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(1600))
    formats = "in none of the formats MP4"
    bad = [(b"", formats), (b"<html>Not found</html>", formats), (saved(blotches(0)), formats)]
    bad += [(silence.getvalue(), formats), (whole[:-2000], "cut off"), (mkv[: len(mkv) // 2], "ends after")]
    bad += [(fragments[: len(fragments) // 2], "cut off"), (whole[:4000] + bytes(9000) + whole[13000:], "damaged")]
    bad += [(song.getvalue(), "no video track"), (video_file(noise[:1], "mov", "png"), "its codec, png,")]
    bad += [(video_file(noise[:3], "matroska", times=[0, 100, 15 * 10**6]), "past the limit of 14,400")]
    bad += [(video_file(noise, "mpegts", g=10) * 2, "its times start again")]
    for data, cause in bad:
        with pytest.raises(ImageError, match=f"^the given bytes cannot be loaded: .*{cause}"):
            load_video(data)


@pytest.mark.parametrize(
    ("module", "limit", "cause"),
    [
        (sources, "MOST_VIDEO_BYTES", "10 bytes"),
        (video_limits, "MOST_STORED_FRAMES", "10 frames"),
        (video_limits, "MOST_FRAME_PIXELS", "96 x 64 pixels"),
    ],
)
def test_the_limits(monkeypatch, module, limit, cause):
    data = video_file(numbered(11), "matroska")
    monkeypatch.setattr(sources, "MOST_BYTES", 1)
    assert len(load_video(data)[0]) == 11
    monkeypatch.setattr(module, limit, 10)
    with pytest.raises(ImageError, match=cause):
        load_video(data)


def test_a_playlist_opens_nothing(tmp_path, monkeypatch):
    segment = video_file(numbered(10), "mpegts")
    (tmp_path / "a.ts").write_bytes(segment)
    monkeypatch.chdir(tmp_path)
    with serving(lambda request: request.reply(segment)) as host:
        lists = {"a.ffconcat": "ffconcat version 1.0\nfile a.ts\n"}
        for name, target in (("near.m3u8", tmp_path / "a.ts"), ("far.m3u8", f"{host.url}/a.ts")):
            lists[name] = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n"
        for name, text in lists.items():
            (tmp_path / name).write_text(text)
            with pytest.raises(ImageError, match="in none of the formats"):
                load_video(tmp_path / name)
        assert not host.seen
    with av.open(io.BytesIO(lists["a.ffconcat"].encode())) as unguarded:
        assert unguarded.streams.video, "FFmpeg alone follows it"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    recipe = Qwen3Recipe("qwen3_vl", heads=1, head_dim=64)
    return with_video_token(write_qwen3(tmp_path_factory.mktemp("qwen3"), recipe, qwen3_model(recipe)))


def test_a_file_gives_the_processor_s_prompt(folder):
    data = video_file(numbered(107), rate=Fraction(30000, 1001), **B_FRAMES)
    with av.open(io.BytesIO(data)) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    text = "A <|vision_start|><|video_pad|><|vision_end|>"
    expected = processed(folder, "qwen3_vl", text, [frames], [30000 / 1001], do_sample_frames=True)
    with open_pipeline(folder) as pipe:
        ids = encode(pipe, [user(text, video_part(data))], templated=False)
    assert ids == expected.input_ids.masked_fill(expected.mm_token_type_ids > 0, 0)[0].tolist()
    indices = [0, 18, 35, 53, 71, 88, 106, 106]
    assert b"".join(picture.tobytes() for _, picture in ids.pictures) == np.stack(frames)[indices].tobytes()


def test_a_server_takes_files_only_from_where_images_may_come(folder, tmp_path):
    data = video_file(numbered(30))
    (tmp_path / "open").mkdir()
    for path in (tmp_path / "open" / "a.mp4", tmp_path / "b.mp4"):
        path.write_bytes(data)
    allowed = {"allowed_media_domains": ["127.0.0.1"], "allowed_media_folders": [str(tmp_path / "open")]}
    with threaded(folder, **allowed) as server, serving(lambda request: request.reply(data)) as host:

        def post(url):
            return server.post("/v1/chat/completions", messages=[user(video_part(url), "What?")], max_tokens=1)

        tokens = len(encode(server.pipe, [user(video_part(data), "What?")]))
        for url in (
            f"data:video/mp4;codecs=avc1,opus;base64,{base64.b64encode(data).decode()}",
            host.url,
            f"{tmp_path}/open/a.mp4",
        ):
            assert post(url).json()["usage"]["prompt_tokens"] == tokens
        assert "not in a folder" in post(f"file://{tmp_path}/b.mp4").text
        assert "not among the allowed" in post(host.url.replace("127.0.0.1", "localhost")).text
        assert len(host.seen) == 1
    with serving(lambda request: request.reply(data)) as host, pytest.raises(ImageError, match="is not public"):
        open_clip(host.url, None, ImagePolicy())
    assert not host.seen
