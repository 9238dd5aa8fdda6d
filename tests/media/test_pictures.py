"""Each kind of fault that a picture can have, in each format that can have it."""

import io
import struct
import zlib

import av
import numpy as np
import pillow_heif
import pypdfium2
import pytest
from PIL import ExifTags, Image, ImageCms, TiffImagePlugin

from tests.support import COLOURS, assert_quadrants, in_bt2020, quartered
from vlmdemo.core.errors import UserError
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
        assert loaded.mode == "RGB"
        assert loaded.size == item.size
        assert loaded.info == {}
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


def png(path, bits, colour_type, rows, width, **chunks):
    """Of kinds that Pillow cannot write."""
    header = struct.pack(">IIBBBBB", width, len(rows), bits, colour_type, 0, 0, 0)
    parts = {"IHDR": header, **chunks, "IDAT": zlib.compress(b"".join(b"\0" + row for row in rows)), "IEND": b""}
    named = (name.encode() + data for name, data in parts.items())
    framed = (struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in named)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    return open_media(path)[0]


def test_16_bit_colour(tmp_path):
    rows = [row.tobytes() for row in (np.asarray(quartered()).astype(int) * 257).astype(">u2")]
    picture = png(tmp_path / "deep.png", 16, 2, rows, 96)
    assert_quadrants(picture.load(), within=0)
    assert picture.notes == ("Reduced to 8 bits a colour.",)


@pytest.mark.parametrize(
    ("bits", "colour_type", "row", "key"),
    [(2, 0, b"\x80", b"\0\2"), (4, 0, b"\x10", b"\0\1"), (16, 2, b"\x12\x34" * 3 + bytes(6), b"\x12\x34" * 3)],
)
def test_a_transparent_colour_at_another_depth(tmp_path, bits, colour_type, row, key):
    picture = png(tmp_path / "a.png", bits, colour_type, [row], 2, tRNS=key).load()
    assert [picture.getpixel((x, 0)) for x in (0, 1)] == [WHITE, (0, 0, 0)]


@pytest.mark.parametrize(("gamma", "shown"), [(100_000, 186), (45_455, 128)])
def test_a_pngs_gamma(tmp_path, gamma, shown):
    picture = png(tmp_path / "a.png", 8, 0, [b"\x80"], 1, gAMA=struct.pack(">I", gamma))
    assert picture.load().getpixel((0, 0)) == (shown,) * 3


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "CMYK"])
def test_an_uncompressed_tiff_on_its_side(read, mode):
    shown = quartered().convert(mode)
    image, _ = read(shown.transpose(STORED[6]), "TIFF", tiffinfo={ExifTags.Base.Orientation: 6})
    assert image.tobytes() == shown.convert("RGB").tobytes()


def test_a_bmps_fourth_byte_is_transparency_unless_it_is_unused(read):
    assert_quadrants(read(quartered(HALF_CLEAR, mode="RGBA"), "BMP")[0], [COLOURS[0], WHITE, (127,) * 3, COLOURS[3]])
    assert_quadrants(read(quartered([(*each, 0) for each in COLOURS], mode="RGBA"), "BMP")[0])


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (np.array([[0, 1365], [2730, 4095]], "u2"), {}),
        (np.array([[np.nan, 1 / 3], [2 / 3, np.inf]], "f4"), {}),
        (np.array([[65535, 43690], [21845, 0]], "u2"), {"tiffinfo": {ExifTags.Base.PhotometricInterpretation: 0}}),
    ],
)
def test_greys_that_would_come_out_black_or_as_a_negative(read, values, options):
    assert_quadrants(read(Image.fromarray(values), "TIFF", **options)[0], [(85 * at,) * 3 for at in range(4)], within=1)


def test_the_white_of_a_16_bit_jpeg_2000_stays_white(tmp_path):
    colours, encoder = [*COLOURS[:3], WHITE], av.VideoCodecContext.create("jpeg2000", "w")
    encoder.width, encoder.height, encoder.pix_fmt, encoder.options = 96, 64, "rgb48le", {"pred": "dwt53"}
    frame = av.VideoFrame.from_ndarray(np.asarray(quartered(colours)).astype("u2") * 257, "rgb48le")
    (tmp_path / "a.jp2").write_bytes(b"".join(map(bytes, encoder.encode(frame) + encoder.encode())))
    assert_quadrants(open_media(tmp_path / "a.jp2")[0].load(), colours)


@pytest.mark.parametrize(("transfer", "within"), [(13, 8), (16, 25)])
def test_a_heic_in_wide_colours_or_hdr(read, transfer, within):
    stored = Image.fromarray((in_bt2020(quartered(), hdr=transfer == 16) * 255).round().astype("u1"))
    tags = {"color_primaries": 9, "transfer_characteristics": transfer, "matrix_coefficients": 9}
    image, notes = read(stored, "HEIF", quality=-1, chroma=444, **tags)
    assert_quadrants(image, within=within)
    assert "converted" in notes


def test_a_later_page_does_not_take_the_first_ones_profile(tmp_path):
    with TiffImagePlugin.AppendingTiffWriter(tmp_path / "a.tif", True) as file:
        for options in ({"icc_profile": swapped_profile(), "dpi": (200, 100)}, {}):
            quartered().save(file, "TIFF", **options)
            file.newFrame()
    first, second = open_media(tmp_path / "a.tif")
    assert len(first.notes) == 2
    assert second.notes == ()
    assert second.load().tobytes() == quartered().tobytes()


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
    for count, frame in zip((1, 3), clip.load_frames([0, 2]), strict=True):
        assert_quadrants(frame, [*COLOURS[:count], *[WHITE] * (4 - count)])


def test_a_pngs_picture_for_old_viewers_is_not_a_frame(tmp_path):
    frames = [quartered(), quartered(COLOURS[::-1])]
    Image.new("RGB", (96, 64)).save(
        tmp_path / "a.png", save_all=True, append_images=frames, default_image=True, duration=1000
    )
    (clip,) = open_media(tmp_path / "a.png")
    assert clip.timeline.duration == pytest.approx(2)
    assert_quadrants(clip.load())


def test_a_large_jpeg_keeps_its_size_though_its_preview_is_decoded_small(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    quartered(size=(3001, 4003)).transpose(STORED[6]).save(tmp_path / "a.jpg", exif=exif)
    (picture,) = open_media(tmp_path / "a.jpg")
    assert picture.size == (3001, 4003)
    assert picture.load(900).size == (751, 1001)
    assert picture.load().size == (3001, 4003)
    assert_quadrants(picture.load(900))
