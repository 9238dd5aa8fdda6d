"""A JPEG that is cut short shows what a browser shows, or is refused. It never becomes a black or a grey picture."""

import io

import numpy as np
import pytest
from PIL import Image

from tests.support import assert_quadrants, quartered
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.media import open_media
from vlmdemo.media.decoders.probe import probe_file
from vlmdemo.media.decoding import explain_errors

SCAN, TABLE = b"\xff\xda", b"\xff\xc4"


def jpeg(image, **options):
    image.save(file := io.BytesIO(), "JPEG", quality=90, **options)
    return file.getvalue()


def read(path):
    """Return the picture and its notes, decoded in this process, which is quicker than a worker."""
    with explain_errors(path.name):
        (info,) = probe_file(path, None, Settings())
        return info.read(None), " ".join(info.notes)


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("RGB", {}),
        ("RGB", {"restart_marker_rows": 1}),
        ("RGB", {"progressive": True}),
        ("L", {"progressive": True}),
        pytest.param("RGB", {"progressive": True, "restart_marker_rows": 1}, marks=pytest.mark.slow),
        pytest.param("CMYK", {"progressive": True}, marks=pytest.mark.slow),
    ],
)
def test_a_jpeg_cut_at_any_byte_is_shown_with_a_note_or_refused(tmp_path, mode, options):
    image = quartered(size=(64, 128)).convert(mode)
    content, path = jpeg(image, **options), tmp_path / "cut.jpg"
    first_scan = content.index(SCAN)
    all_rows_from = content.index(TABLE, first_scan) if "progressive" in options else len(content) - 2
    for length in range(first_scan - 40, len(content)):
        path.write_bytes(content[:length])
        try:
            picture, notes = read(path)
        except UserError as error:
            assert length < all_rows_from
            assert str(error).startswith("cut.jpg is damaged or cut short"), length
            continue
        assert "end is missing" in notes
        errors = np.abs(np.subtract(picture, image.convert("RGB"), dtype=int))
        # Away from the quarters' edges, which the first scan blurs, and above the last rows, which may be lost.
        for row in (8, 96):
            assert errors[row : row + 8, [0, 4, 59, 63]].mean() < 16, length


@pytest.mark.parametrize("side", [None, 200, 1000])
def test_a_progressive_jpeg_cut_inside_a_header_is_whole_at_every_size(tmp_path, side):
    content = jpeg(quartered(size=(2400, 1600)), progressive=True)
    (tmp_path / "cut.jpg").write_bytes(content[: content.rindex(SCAN) + 5])
    (picture,) = open_media(tmp_path / "cut.jpg")
    assert picture.size == (2400, 1600)
    assert_quadrants(picture.load(side))


def test_a_cut_jpeg_is_turned_upright_and_its_thumbnail_is_not_taken_for_its_end(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    sideways = quartered().transpose(Image.Transpose.ROTATE_90)
    content = jpeg(sideways, progressive=True, exif=exif.tobytes() + jpeg(Image.new("RGB", (8, 8))))
    (tmp_path / "cut.jpg").write_bytes(content[: content.rindex(TABLE) + 5])
    assert_quadrants(read(tmp_path / "cut.jpg")[0])
