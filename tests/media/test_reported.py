"""Kinds of file that other tools have been reported to get wrong."""

import io
import json
import random
import re
import struct
from itertools import pairwise
from types import SimpleNamespace

import av
import numpy as np
import pytest
from PIL import Image, ImageDraw

from tests.support import DATA, assert_quadrants, noise, quadrants, quartered, write_clip
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.media import open_media
from vlmdemo.media.decoders.colours import convert_to_rgb
from vlmdemo.media.decoders.video import probe_video

REPORTED = DATA / "reported"
CASES = json.loads((REPORTED / "expected.json").read_text(encoding="utf-8"))


def opened(path):
    (item,) = open_media(REPORTED / path)
    return item, item.load(), " ".join(item.notes)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case["kind"] in ("image", "video")])
def test_size_colours_and_length(name):
    case, (item, image, _) = CASES[name], opened(name)
    assert list(image.size) == case.get("size", list(item.size))
    if "quadrants" in case:
        assert_quadrants(image, case["quadrants"])
    if "duration" in case:
        assert item.timeline.duration == pytest.approx(case["duration"], abs=0.05)


@pytest.mark.parametrize("name", ["korean_font_not_embedded.pdf", "chinese_font_not_embedded.pdf"])
def test_text_is_drawn_or_said_to_be_missing(name):
    _, image, notes = opened(name)
    drawn = image.convert("L").crop((0, image.height // 4, *image.size)).getextrema()[0] < 128
    assert drawn != ("neither in the file nor on this machine" in notes)


@pytest.mark.parametrize(("name", "size"), [("card_600dpi.pdf", (2024, 1276)), ("user_unit.pdf", (889, 667))])
def test_a_page_has_its_true_resolution(name, size):
    assert opened(name)[0].size == pytest.approx(size, abs=2)


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("xfa_form.pdf", "print it to PDF"),
        ("portfolio.pdf", "only its cover"),
        ("further/portfolio_aes.pdf", "only its cover"),
        ("further/xfa_noflag.pdf", "print it to PDF"),
        ("further/identity_ko_notou.pdf", "Some text is missing"),
        ("further/bold_white_red_rule.png", "put on black"),
        ("further/dark_theme_bars.png", "put on black"),
        ("further/logo_grey_tagline.png", "put on black"),
        ("further/three_shades.png", "put on dark grey"),
        ("further/faint_white.png", "put on black"),
        ("further/card_beside_white.png", "put on black"),
        ("further/light_grey.png", "put on black"),
        ("further/scan_with_footer.pdf", "Rendered at 600 dpi"),
        ("further/huge_user_unit.pdf", "Rendered at 0.3 dpi"),
        *((f"further/{path.name}", "put on white") for path in sorted(REPORTED.glob("further/*_ok.png"))),
        ("interlaced.mts", "nterlaced"),
        ("preview_stream_first.ts", "2 video streams"),
        ("no_end_marker.jpg", "end is missing"),
        ("white_on_transparent.png", "put on black"),
    ],
)
def test_what_was_done_or_is_missing_is_said(name, said):
    assert said in opened(name)[2]


@pytest.mark.parametrize(
    ("shapes", "backing"),
    [
        ([("text", "black")], 255),
        ([("card", "white"), ("text", "black")], 255),
        ([("bar", "red"), ("text", "white")], 0),
        ([("card", "white")], 0),
        ([("text", "white"), ("low text", "black")], 128),
    ],
)
def test_the_backing_contrasts_and_is_white_where_that_reads_well(tmp_path, shapes, backing):
    draw = ImageDraw.Draw(image := Image.new("RGBA", (900, 400)))
    for shape, colour in shapes:
        if "text" in shape:
            draw.text((60, 250 if "low" in shape else 60), "Quarterly total", colour, font_size=60)
        else:
            draw.rectangle((20, 20, 880, 380) if shape == "card" else (100, 200, 300, 380), colour)
    image.save(tmp_path / "a.png")
    assert opened(tmp_path / "a.png")[1].getpixel((0, 0)) == (backing,) * 3


def test_heavy_white_lettering_is_not_taken_for_a_shape(tmp_path):
    draw = ImageDraw.Draw(image := Image.new("RGBA", (800, 400)))
    draw.text((20, 0), "SOS", "white", font_size=280, stroke_width=10)
    draw.text((20, 330), "Quarterly total", "black", font_size=40)
    image.save(tmp_path / "a.png")
    assert "put on grey" in opened(tmp_path / "a.png")[2]


def test_each_copy_of_a_form_shows_its_own_value():
    first, second = (np.asarray(each.load()) for each in open_media(REPORTED / "further/two_forms_append.pdf"))
    assert (first != second).any()
    assert np.asarray(opened("further/form_emptyap.pdf")[1])[200:].min() < 128


@pytest.mark.parametrize("name", ["form_box_only.pdf", "form_value_on_parent.pdf"])
def test_a_value_that_its_appearance_leaves_out_is_drawn(name):
    image = opened(f"further/{name}")[1].convert("L")
    inside = [round(at * 200 / 72) for at in (23, 63, 217, 87)]  # the field, without its border
    assert image.crop(inside).getextrema()[0] < 128


def test_a_jpeg_that_ends_in_grey_is_not_taken_for_half_of_one(tmp_path):
    (image := Image.new("RGB", (320, 240), (128,) * 3)).paste(noise((200, 100)))
    image.save(whole := io.BytesIO(), "JPEG")
    (tmp_path / "a.jpg").write_bytes(whole.getvalue()[:-2])
    assert "end is missing" in opened(tmp_path / "a.jpg")[2]


def test_half_a_jpeg_is_still_refused(tmp_path):
    noise((320, 240)).save(whole := io.BytesIO(), "JPEG")
    (tmp_path / "a.jpg").write_bytes(whole.getvalue()[: whole.tell() // 2])
    with pytest.raises(UserError, match="cut short"):
        opened(tmp_path / "a.jpg")


def test_an_avifs_crop_is_applied(tmp_path):
    framed = Image.new("RGB", (192, 128))
    framed.paste(quartered(), (8, 16))
    # A profile of the right length holds the place of the box, which Pillow cannot write.
    framed.save(file := io.BytesIO(), "AVIF", quality=100, icc_profile=bytes(28))
    clap = b"clap" + struct.pack(">8i", 96, 1, 64, 1, -40, 1, -16, 1)
    content = bytearray(file.getvalue().replace(b"colrprof" + bytes(28), clap))
    at = content.index(b"ipma") + 15
    content[at : at + content[at - 1]] = [each | 0x80 for each in content[at : at + content[at - 1]]]  # essential
    (tmp_path / "a.avif").write_bytes(content)
    assert opened(tmp_path / "a.avif")[1].size == (96, 64)
    assert_quadrants(opened(tmp_path / "a.avif")[1])


def test_a_matroskas_crop_is_applied(tmp_path):
    with av.open(REPORTED / "clean_aperture.mov") as source, av.open(tmp_path / "a.mkv", "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in (each for each in source.demux(video=0) if each.size):
            packet.stream = stream
            target.mux(packet)
    assert opened(tmp_path / "a.mkv")[1].size == (320, 240)


def test_hdrs_highlights_stay_apart():
    shades = [colour[1] for colour in quadrants(opened("phone_hlg_bright.mp4")[1])]
    assert min(later - shade for shade, later in pairwise(shades)) >= 3


@pytest.mark.parametrize("transfer", [16, 18], ids=["pq", "hlg"])
@pytest.mark.parametrize("tint", [0, 12])
def test_brighter_hdr_never_comes_out_darker(transfer, tint):
    ramp = Image.fromarray(np.uint8([[(at, at, max(at - tint, 0)) for at in range(256)]]))
    ramp.info = {"nclx_profile": {"color_primaries": 9, "transfer_characteristics": transfer}}
    shades = np.asarray(convert_to_rgb(ramp)[0].convert("L"), int)[0]
    assert (np.maximum.accumulate(shades) - shades).max() <= 2


def two_streams(path, *streams):
    with av.open(path, "w") as container:
        added = [container.add_stream("libx264", 10, width=size[0], height=size[1]) for size, _ in streams]
        for stream, (size, frames) in zip(added, streams, strict=True):
            for _ in range(frames):
                container.mux(stream.encode(av.VideoFrame.from_image(noise(size))))
            container.mux(stream.encode())
    return path


@pytest.mark.parametrize("name", ["a.mkv", "a.mov"])
def test_a_large_still_is_not_taken_for_the_clip(tmp_path, name):
    assert opened(two_streams(tmp_path / name, ((128, 96), 20), ((256, 192), 1)))[0].size == (128, 96)


@pytest.mark.parametrize(("track", "size"), [(0, (256, 192)), (1, (64, 48))])
def test_a_crop_belongs_to_its_own_track(tmp_path, track, size):
    content = bytearray(two_streams(tmp_path / "a.mov", ((128, 96), 5), ((256, 192), 5)).read_bytes())
    at = [found.start() for found in re.finditer(b"trak", content)][track - 2]
    starts = [content.rindex(b"moov"), at]
    for kind in (b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        starts.append(at := content.index(kind, at))
    end = at - 4 + int.from_bytes(content[at - 4 : at])
    content[end:end] = struct.pack(">I4s8i", 40, b"clap", 64, 1, 48, 1, 0, 1, 0, 1)
    for at in starts:
        content[at - 4 : at] = (int.from_bytes(content[at - 4 : at]) + 40).to_bytes(4)
    (tmp_path / "b.mov").write_bytes(content)
    assert opened(tmp_path / "b.mov")[0].size == size


def test_combing_is_removed():
    rows = np.asarray(opened("interlaced.mts")[1].convert("L"), float)
    assert abs(rows[100] - rows[101]).max() < 40


def test_a_damaged_spot_is_noted(tmp_path):
    content = bytearray((path := write_clip(tmp_path / "a.mp4", 60)).read_bytes())
    assert "damaged" not in opened(path)[2]
    with av.open(path) as container:
        packet = list(container.demux(video=0))[30]
    content[packet.pos : packet.pos + packet.size] = random.Random(0).randbytes(packet.size)
    (tmp_path / "b.mp4").write_bytes(content)
    assert "damaged near" in opened(tmp_path / "b.mp4")[2]


@pytest.mark.parametrize(("name", "codec"), [("a.mov", "mjpeg"), ("a.mkv", "libx265"), ("a.mkv", "libx264")])
def test_interlacing_that_only_the_container_states(tmp_path, name, codec):
    combed = np.full((96, 128, 3), 30, np.uint8)
    combed[::2, 32:96] = 220
    with av.open(tmp_path / name, "w") as container:
        stream = container.add_stream(codec, 25, width=128, height=96)
        stream.pix_fmt, stream.codec_context.field_order = "yuvj420p" if codec == "mjpeg" else "yuv420p", 2
        for _ in range(3):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(combed)))
        container.mux(stream.encode())
    _, image, notes = opened(tmp_path / name)
    rows = np.asarray(image.convert("L"), float)
    assert abs(rows[40] - rows[41]).max() < 40
    assert "Interlaced" in notes


@pytest.mark.parametrize(("name", "codec"), [("a.avi", "mpeg4"), ("a.webm", "libvpx"), ("a.mkv", "libx264")])
def test_packets_that_are_lost_are_noted_in_a_clip_too_long_to_decode(tmp_path, monkeypatch, name, codec):
    monkeypatch.setattr("vlmdemo.media.decoders.video._MAX_FULLY_DECODED_PIXELS", 0)
    with av.open(path := tmp_path / name, "w") as container:
        stream = container.add_stream(codec, 10, {"g": "5"}, width=128, height=96)
        for at in range(200):
            container.mux(stream.encode(av.VideoFrame.from_image(noise((128, 96)).rotate(at))))
        container.mux(stream.encode())
    assert probe_video(path, Settings()).notes == ()
    content = path.read_bytes()
    half, lost = len(content) // 2, len(content) // 20
    path.write_bytes(content[:half] + random.Random(0).randbytes(lost) + content[half + lost :])
    assert "damaged near" in " ".join(probe_video(path, Settings()).notes)


def test_an_avi_that_was_written_to_a_pipe_has_its_true_length(tmp_path):
    with (tmp_path / "a.avi").open("wb") as file, av.open(SimpleNamespace(write=file.write), "w", "avi") as container:
        stream = container.add_stream("mpeg4", 10, width=128, height=96)
        for _ in range(20):
            container.mux(stream.encode(av.VideoFrame.from_image(noise((128, 96)))))
        container.mux(stream.encode())
    clip, _, notes = opened(tmp_path / "a.avi")
    assert clip.timeline.duration == 2
    assert notes == ""
