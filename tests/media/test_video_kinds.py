"""What phones, cameras and screen recorders do to a video."""

from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from tests.support import COLOURS, assert_quadrants, frame_number, in_bt2020, numbered_frame, quartered, write_clip
from vlmdemo.core.errors import UserError
from vlmdemo.media import open_media


def write(path, frames, codec="libx264", pix_fmt="yuv420p", prepare=lambda stream: None, **options):
    frames = [av.VideoFrame.from_image(each) if isinstance(each, Image.Image) else each for each in frames]
    with av.open(path, "w") as container:
        stream = container.add_stream(
            codec, 10, options, width=frames[0].width, height=frames[0].height, pix_fmt=pix_fmt
        )
        prepare(stream)
        for frame in frames:
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    (clip,) = open_media(path)
    assert clip.load().size == clip.size
    return clip


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mov", "libx265", {"x265-params": "log-level=none:keyint=10"}),
        ("a.mkv", "ffv1", {}),
        ("a.flv", "flv", {}),
        ("a.wmv", "wmv2", {}),
        ("a.mpg", "mpeg2video", {"bf": "2"}),
        ("a.avi", "mpeg4", {}),
        ("b.avi", "mpeg4", {"bf": "2"}),
        ("a.m2ts", "libx264", {"g": "10"}),
        ("a.3gp", "mpeg4", {}),
        ("a.y4m", "rawvideo", {}),
        ("a.h264", "libx264", {}),
    ],
)
def test_containers_and_codecs(tmp_path, name, codec, options):
    (clip,) = open_media(write_clip(tmp_path / name, 50, 25, codec, **options))
    assert clip.timeline.duration == pytest.approx(2, abs=0.05)
    assert [frame_number(frame) for frame in clip.load_frames([0, 13, 31, 49])] == [0, 13, 31, 49]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_every_rotation_and_mirror(tmp_path, degrees, mirrored):
    shown = quartered().transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else quartered()
    stored = shown.rotate(-degrees, expand=True)
    clip = write(
        tmp_path / "a.mp4", [stored] * 2, prepare=lambda each: each.set_display_rotation(degrees, hflip=mirrored)
    )
    assert clip.size == (96, 64) and bool(clip.notes) == bool(degrees or mirrored)
    assert_quadrants(clip.load())


def test_pixels_that_are_not_square_in_a_turned_video(tmp_path):
    def prepare(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2, 1)
        stream.set_display_rotation(90)

    clip = write(tmp_path / "a.mp4", [quartered().rotate(-90, expand=True).resize((32, 96))] * 2, prepare=prepare)
    assert clip.size == (96, 64) and len(clip.notes) == 2
    assert_quadrants(clip.load())


@pytest.mark.parametrize("pix_fmt", ["yuv420p10le", "yuv444p10le", "yuvj420p", "yuv422p"])
def test_depths_and_ranges(tmp_path, pix_fmt):
    clip = write(tmp_path / "a.mp4", [quartered()] * 2, pix_fmt=pix_fmt)
    assert_quadrants(clip.load(), within=5)
    assert ("Reduced from 10 to 8 bits." in clip.notes) == ("10" in pix_fmt)


def test_hdr_is_not_washed_out(tmp_path):
    coded = in_bt2020(quartered([*COLOURS[:2], (128,) * 3, (255,) * 3]), hdr=True)
    frame = av.VideoFrame.from_ndarray((coded * 65535).round().astype("u2"), "rgb48le")
    frame = frame.reformat(format="yuv420p10le", dst_colorspace="BT2020", dst_color_range="MPEG")
    tags = "colorprim=bt2020:transfer=smpte2084:colormatrix=bt2020nc"
    clip = write(tmp_path / "a.mp4", [frame], pix_fmt="yuv420p10le", **{"x264-params": tags})
    assert_quadrants(clip.load(), [*COLOURS[:2], (128,) * 3, (255,) * 3], within=25)
    assert "HDR" in clip.notes[0]


@pytest.mark.parametrize(
    ("name", "codec", "pix_fmt"), [("a.webm", "libvpx-vp9", "yuva420p"), ("a.mov", "qtrle", "argb")]
)
def test_transparency_goes_onto_white(tmp_path, name, codec, pix_fmt):
    image = quartered([(*COLOURS[0], 255), (0, 0, 0, 0), (0, 0, 0, 0), (*COLOURS[3], 255)], mode="RGBA")
    clip = write(tmp_path / name, [av.VideoFrame.from_ndarray(np.asarray(image), "rgba")] * 3, codec, pix_fmt)
    assert_quadrants(next(clip.load_frames([2])), [COLOURS[0], (255,) * 3, (255,) * 3, COLOURS[3]])
    assert "Transparent parts were put on white." in clip.notes


def test_joined_recordings_whose_clock_and_size_start_again(tmp_path):
    parts = write_clip(tmp_path / "1.ts", 20), write_clip(tmp_path / "2.ts", 30, size=(320, 192))
    (tmp_path / "both.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    (clip,) = open_media(tmp_path / "both.ts")
    assert clip.timeline.duration == pytest.approx(5)
    frames = list(clip.load_frames([5, 19, 20, 49]))
    assert [(frame_number(each), each.size) for each in frames] == [(each, (160, 96)) for each in (5, 19, 0, 29)]


def test_a_recording_that_was_cut_short_says_so(tmp_path):
    whole = write_clip(tmp_path / "whole.mkv", 300, codec="ffv1").read_bytes()
    (tmp_path / "half.mkv").write_bytes(whole[: len(whole) // 2])
    (clip,) = open_media(tmp_path / "half.mkv")
    assert 5 < clip.timeline.duration < 20 and "header states 30.0 s" in clip.notes[-1]
    assert frame_number(next(clip.load_frames([clip.timeline.count - 1]))) == clip.timeline.count - 1


def test_joined_recordings_whose_clock_leaps(tmp_path):
    (clip,) = open_media(write_clip(tmp_path / "a.ts", 40, stamps=[*range(20), *range(30_000, 30_020)], bf="0"))
    assert clip.timeline.duration == pytest.approx(4)
    assert "header states" in clip.notes[-1]


def test_a_bare_stream_keeps_its_own_rate(tmp_path):
    (clip,) = open_media(write_clip(tmp_path / "a.h264", 20, fps=5))
    assert clip.timeline.duration == 4
    assert clip.notes == ()


def test_jpegs_end_to_end_are_a_video(tmp_path):
    with (tmp_path / "a.mjpeg").open("wb") as file:
        for number in range(50):
            numbered_frame(number).save(file, "JPEG")
    (clip,) = open_media(tmp_path / "a.mjpeg")
    assert [frame_number(frame) for frame in clip.load_frames([0, 31, 49])] == [0, 31, 49]
    assert "25 a second is assumed" in clip.notes[0]


@pytest.mark.parametrize("codec", ["libx264", "mpeg4"])
def test_an_avi_with_reordered_frames_keeps_its_pauses(tmp_path, codec):
    (clip,) = open_media(write_clip(tmp_path / "a.avi", 40, 10, codec, [*range(20), *range(60, 80)], bf="2"))
    indices = [round(second * clip.timeline.fps) for second in (1, 4, 7)]
    assert clip.timeline.duration == pytest.approx(8, abs=0.05)
    assert [frame_number(frame) for frame in clip.load_frames(indices)] == [10, 19, 30]


def test_a_late_clock_is_not_a_long_video(tmp_path):
    (clip,) = open_media(write_clip(tmp_path / "a.wmv", 20, 10, "wmv2", range(500_000, 500_020)))
    assert clip.timeline.duration == pytest.approx(2)
    assert clip.notes == ()


@pytest.mark.parametrize("lost", [range(100, 103), range(40, 200)])
def test_a_damaged_spot_is_skipped_but_not_a_long_stretch(tmp_path, lost):
    path = write_clip(tmp_path / "a.mp4", 200, g="10", bf="0")
    with av.open(path) as container, path.open("r+b") as file:
        for packet in [each for number, each in enumerate(container.demux()) if number in lost]:
            file.seek(packet.pos)
            file.write(b"\xff" * packet.size)
    frames = open_media(path)[0].load_frames([20, 101, 150])
    if len(lost) > 50:
        with pytest.raises(UserError, match=r"a\.mp4 is damaged .*frame 102"):
            list(frames)
    else:
        assert [frame_number(frame) for frame in frames][::2] == [20, 150]


def test_a_tag_that_is_not_utf_8(tmp_path):
    content = write_clip(tmp_path / "a.mkv", 5).read_bytes()
    (tmp_path / "a.mkv").write_bytes(content.replace(b"Lavf", b"L\xe9\xfff"))
    assert open_media(tmp_path / "a.mkv")[0].timeline.count == 5
