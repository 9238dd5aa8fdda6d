"""Each kind of fault that a picture can have, in each format that can have it."""

import io
import struct
import zlib

import numpy as np
import pillow_heif
import pypdfium2
import pytest
from PIL import ExifTags, Image, ImageCms

from tests.support import COLOURS, assert_quadrants, quartered
from vlmdemo.errors import UserError
from vlmdemo.media import Clip, open_media

pillow_heif.register_heif_opener()

FLIP, WHITE = Image.Transpose, (255, 255, 255)
STORED = {2: FLIP.FLIP_LEFT_RIGHT, 3: FLIP.ROTATE_180, 4: FLIP.FLIP_TOP_BOTTOM, 5: FLIP.TRANSPOSE}
STORED |= {6: FLIP.ROTATE_90, 7: FLIP.TRANSVERSE, 8: FLIP.ROTATE_270}
HALF_CLEAR = [(*COLOURS[0], 255), (0, 0, 0, 0), (0, 0, 0, 128), (*COLOURS[3], 255)]


@pytest.fixture
def read(tmp_path):
    def save_and_open(image, kind, **options):
        image.save(tmp_path / "file", kind, **options)
        (item,) = open_media(tmp_path / "file")
        loaded = item.load()
        assert (loaded.mode, loaded.size, loaded.info) == ("RGB", item.size, {})
        return loaded, " ".join(item.notes)

    return save_and_open


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation(read, kind, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = quartered().transpose(STORED[orientation]) if orientation > 1 else quartered()
    image, notes = (
        read(stored, kind, exif=exif.tobytes(), quality=95) if kind != "TIFF" else read(stored, kind, exif=exif)
    )
    assert image.size == (96, 64) and ("Turned upright" in notes) == (orientation > 1)
    assert_quadrants(image)


def test_broken_exif_is_ignored(read):
    assert_quadrants(read(quartered(), "JPEG", exif=b"Exif\0\0II*\0\xff\xff\xff\x7fnonsense")[0])


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF", "AVIF", "HEIF", "JPEG2000", "QOI"])
def test_an_alpha_channel_goes_onto_white(read, kind):
    image, notes = read(quartered(HALF_CLEAR, mode="RGBA"), kind)
    assert_quadrants(image, [COLOURS[0], WHITE, (127, 127, 127), COLOURS[3]])
    assert "put on white" in notes


@pytest.mark.parametrize(
    ("mode", "values", "kind", "transparency"),
    [
        ("P", [0, 1, 1, 0], "PNG", 1),
        ("P", [0, 1, 1, 0], "PNG", b"\xff\0"),
        ("P", [0, 1, 1, 0], "GIF", 1),
        ("L", [0, 9, 9, 0], "PNG", 9),
        ("I;16", [0, 900, 900, 0], "PNG", 900),
        ("RGB", [(0, 0, 0), (9, 9, 9), (9, 9, 9), (0, 0, 0)], "PNG", (9, 9, 9)),
        ("LA", [(0, 255), (0, 0), (0, 0), (0, 255)], "PNG", None),
    ],
)
def test_other_forms_of_transparency(read, mode, values, kind, transparency):
    stored = quartered(values, mode=mode)
    if mode == "P":
        stored.putpalette([0, 0, 0, 9, 9, 9])
    image, notes = read(stored, kind, **{"transparency": transparency} if transparency else {})
    assert_quadrants(image, [(0, 0, 0), WHITE, WHITE, (0, 0, 0)], within=0)
    assert "put on white" in notes


def test_an_opaque_alpha_channel_is_not_worth_a_note(read):
    assert read(quartered().convert("RGBA"), "PNG")[1] == ""


@pytest.mark.parametrize(("mode", "kind"), [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("LAB", "TIFF")])
def test_print_colours(read, mode, kind):
    image, notes = read(quartered().convert(mode), kind)
    assert_quadrants(image)
    assert "to RGB" in notes


@pytest.mark.parametrize(
    ("values", "kind", "note"),
    [
        (np.array([0, 21845, 43690, 65535], "<u2"), "PNG", "from 16 to 8"),
        (np.array([0, 21845, 43690, 65535], ">u2"), "TIFF", "from 16 to 8"),
        (np.array([0, 21845, 43690, 65535], "<u2"), "PPM", "from 16 to 8"),
        (np.array([0, 1 / 3, 2 / 3, 1], "f4"), "TIFF", "floating point"),
        (np.array([-1000, 0, 1000, 2000], "i4"), "TIFF", "-1000 to 2000"),
    ],
)
def test_deep_greys_are_scaled_and_not_clipped(read, values, kind, note):
    image, notes = read(Image.fromarray(values.reshape(2, 2).repeat(8, 0).repeat(8, 1)), kind)
    assert_quadrants(image, [(grey,) * 3 for grey in (0, 85, 170, 255)], within=0)
    assert note in notes


def test_16_bit_colour(tmp_path):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    rows = b"".join(b"\0" + (row.astype("u2") * 257).astype(">u2").tobytes() for row in np.asarray(quartered()))
    parts = chunk(b"IHDR", struct.pack(">IIBBBBB", 96, 64, 16, 2, 0, 0, 0)), chunk(b"IDAT", zlib.compress(rows))
    (tmp_path / "deep.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(parts) + chunk(b"IEND", b""))
    (item,) = open_media(tmp_path / "deep.png")
    assert_quadrants(item.load(), within=0)
    assert item.notes == ("Reduced to 8 bits a colour.",)


def swapped_profile():
    """sRGB with red and blue exchanged, which a reader that ignores profiles cannot pass by luck."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    return profile.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_a_profile_is_applied(read, kind):
    image, notes = read(quartered([colour[::-1] for colour in COLOURS]), kind, icc_profile=swapped_profile())
    assert_quadrants(image)
    assert "its own profile" in notes


def test_a_profile_with_transparency_and_a_broken_one(read):
    image, _ = read(quartered(HALF_CLEAR, mode="RGBA"), "PNG", icc_profile=swapped_profile())
    assert_quadrants(image, [COLOURS[0][::-1], WHITE, (127, 127, 127), COLOURS[3][::-1]], within=2)
    image, notes = read(quartered(), "PNG", icc_profile=b"nonsense")
    assert_quadrants(image, within=0)
    assert notes == ""


@pytest.mark.parametrize("kind", ["MPO", "HEIF"])
def test_a_camera_file_with_embedded_pictures_is_one_picture(read, kind):
    image, notes = read(quartered(), kind, save_all=True, append_images=[Image.new("RGB", (96, 64))])
    assert_quadrants(image)
    assert "only the main one" in notes


def test_a_fax_gets_square_pixels(read):
    image, notes = read(quartered([0, 1, 1, 0], mode="1"), "TIFF", dpi=(204, 98), compression="group4")
    assert image.size == (96, 133) and "square pixels" in notes


def test_a_tiffs_pages_may_differ_and_its_thumbnails_are_not_pages(tmp_path):
    thumbnail, second = Image.new("RGB", (8, 8)), quartered(size=(40, 80)).convert("CMYK")
    thumbnail.encoderinfo, second.encoderinfo = {"tiffinfo": {254: 1}}, {"tiffinfo": {254: 2}}
    quartered().save(tmp_path / "scan.tif", save_all=True, append_images=[thumbnail, second])
    pages = open_media(tmp_path / "scan.tif")
    assert [(page.page, page.size) for page in pages] == [(1, (96, 64)), (2, (40, 80))]
    assert_quadrants(pages[1].load())


def test_a_raw_file_is_not_taken_for_its_preview(read):
    with pytest.raises(UserError, match="raw file"):
        read(quartered(), "TIFF", tiffinfo={254: 1, 50706: b"\1\4\0\0"})


def test_a_pdfs_page_is_turned_and_cropped_as_it_asks(tmp_path):
    buffer = io.BytesIO()
    sheet = Image.new("RGB", (200, 200))
    sheet.paste(quartered().transpose(FLIP.ROTATE_90))
    sheet.save(buffer, "PDF", resolution=72, quality=95)
    document = pypdfium2.PdfDocument(buffer.getvalue())
    page = document[0]
    page.set_rotation(90)
    page.set_cropbox(0, 104, 64, 200)
    document.save(tmp_path / "turned.pdf")
    (item,) = open_media(tmp_path / "turned.pdf")
    assert item.size == item.load().size == (267, 178)
    assert_quadrants(item.load())


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "AVIF"])
def test_an_animations_frames_are_whole_and_on_white(tmp_path, kind):
    clear, solid = (0, 0, 0, 0), [(*colour, 255) for colour in COLOURS]
    frames = [quartered([*solid[:count], *[clear] * (4 - count)], mode="RGBA") for count in (1, 2, 3)]
    frames[0].save(tmp_path / "file", kind, save_all=True, append_images=frames[1:], duration=500, quality=95)
    (clip,) = open_media(tmp_path / "file")
    assert isinstance(clip, Clip) and clip.timeline.duration == pytest.approx(1.5)
    for count, frame in zip((1, 3), clip.frames([0, 2]), strict=True):
        assert_quadrants(frame, [*COLOURS[:count], *[WHITE] * (4 - count)])


def test_a_pngs_picture_for_old_viewers_is_not_a_frame(tmp_path):
    frames = [quartered(), quartered(COLOURS[::-1])]
    Image.new("RGB", (96, 64)).save(
        tmp_path / "a.png", save_all=True, append_images=frames, default_image=True, duration=1000
    )
    (clip,) = open_media(tmp_path / "a.png")
    assert clip.timeline.duration == pytest.approx(2)
    assert_quadrants(clip.load())
