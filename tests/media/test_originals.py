"""A picture's own encoding is used only if it gives our pixels, and never with its metadata."""

import base64
import io
from contextlib import suppress
from dataclasses import replace

import pytest
from PIL import ExifTags, Image, PngImagePlugin

from tests.support import CAT, DATA, request, user
from vlmdemo.core.errors import UserError
from vlmdemo.engine.engine import Engine
from vlmdemo.media import open_media
from vlmdemo.media.originals import read_original

SECRET = "52.5200 N"


def write_photo(path, **options):
    exif = Image.Exif()
    exif[ExifTags.Base.ImageDescription] = SECRET
    text = PngImagePlugin.PngInfo()
    text.add_text("Place", SECRET)
    Image.open(CAT).save(path, exif=exif, comment=SECRET, pnginfo=text, **options)
    path.write_bytes(path.read_bytes() + SECRET.encode())
    return path


def send_as_cell(turn, fake_server, listing, **options):
    """Return the picture that the server gets."""
    cell = replace(request("far", turn, **options), is_batch_cell=True)
    list(Engine(listing(fake_server.entry("served"))).answer(cell))
    picture, _text = fake_server.bodies[0]["messages"][0]["content"]
    return base64.b64decode(picture["image_url"]["url"].partition(",")[2])


def has_same_pixels(original, media):
    image = Image.open(io.BytesIO(original.content))
    return (image.size, image.tobytes()) == (media.size, media.load().tobytes())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.png", {}),
        ("a.jpg", {}),
        ("a.jpg", {"progressive": True}),
        ("a.jpg", {"keep_rgb": True}),
        ("a.jpg", {"restart_marker_rows": 1}),
    ],
)
def test_the_pixels_stay_and_the_metadata_goes(tmp_path, name, options):
    (media,) = open_media(write_photo(tmp_path / name, **options))
    original = read_original(media)
    assert has_same_pixels(original, media)
    assert SECRET.encode() not in original.content


def test_no_odd_file_gives_other_pixels():
    pictures = []
    for path in (DATA / "inputs").rglob("*"):
        if path.suffix.lower() in (".jpg", ".jpeg", ".png"):
            with suppress(UserError):
                pictures += open_media(path)
    originals = {media: read_original(media) for media in pictures}
    assert None in originals.values()
    assert [
        media.name for media, original in originals.items() if original and not has_same_pixels(original, media)
    ] == []


def test_a_photo_that_must_be_turned_reaches_the_server_upright_and_without_its_place(tmp_path, fake_server, listing):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSMapDatum: SECRET}
    Image.open(CAT).save(tmp_path / "a.jpg", exif=exif)
    assert SECRET.encode() in (tmp_path / "a.jpg").read_bytes()
    sent = send_as_cell(user("Hi", tmp_path / "a.jpg"), fake_server, listing)
    assert Image.open(io.BytesIO(sent)).size == Image.open(CAT).size[::-1]
    assert SECRET.encode() not in sent


def add_thumbnail(jpeg):
    return jpeg[:4] + b"\x00\x13" + jpeg[6:18] + b"\x01\x01rgb" + jpeg[20:]


def drop_huffman_tables(jpeg):
    return jpeg[: jpeg.index(b"\xff\xc4")] + jpeg[jpeg.index(b"\xff\xda") :]


def spoil_last_pixel_checksum(png):
    return png[:-16] + bytes(4) + png[-12:]


@pytest.mark.parametrize(
    ("name", "alter"), [("a.jpg", add_thumbnail), ("a.jpg", drop_huffman_tables), ("a.png", spoil_last_pixel_checksum)]
)
def test_an_unusual_file_is_not_used_though_we_can_read_it(tmp_path, name, alter):
    path = tmp_path / name
    Image.open(CAT).save(path, icc_profile=None)
    path.write_bytes(alter(path.read_bytes()))
    (media,) = open_media(path)
    assert not media.notes
    assert read_original(media) is None


def test_a_file_that_has_changed_is_not_used(tmp_path):
    (media,) = open_media(write_photo(tmp_path / "a.jpg"))
    write_photo(tmp_path / "a.jpg", quality=20)
    assert read_original(media) is None


@pytest.mark.parametrize(("budget", "is_original"), [("released", True), (64, False)])
def test_a_batch_sends_it_unless_the_picture_is_resized(tmp_path, fake_server, listing, budget, is_original):
    turn = user("Hi", write_photo(tmp_path / "a.jpg"))
    sent = send_as_cell(turn, fake_server, listing, budget=budget)
    assert (sent == read_original(turn.media[0]).content) == is_original
