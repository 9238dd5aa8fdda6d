"""A PDF's words are read with their places on the rendered page, unless they do not stand for the page."""

import pytest
from PIL import Image, ImageOps

from tests.pdfs import SCAN, make_page, show, show_lines
from vlmdemo.media import open_media
from vlmdemo.media.text_layer import read_text_layer


def list_texts(page):
    return [word.text for word in read_text_layer(page).words]


@pytest.mark.parametrize(
    "entries", ["", "/Rotate 90", "/Rotate 180", "/Rotate 270 /CropBox [50 300 400 700]", "/UserUnit 0.5"]
)
def test_a_words_box_is_where_its_ink_is(tmp_path, entries):
    page = make_page(tmp_path / "a.pdf", show("Harbour", 100, 600, size=20), entries)
    (word,) = read_text_layer(page).words
    ink = ImageOps.invert(page.load()).getbbox()
    assert word.text == "Harbour"
    assert word.box == pytest.approx(ink, abs=16)


def test_text_that_nobody_sees_is_left_out(tmp_path):
    content = show("seen by all", 100, 600) + show("cropped", 100, 100) + "1 g " + show("white", 100, 500)
    page = make_page(tmp_path / "a.pdf", content, "/CropBox [0 300 612 792]")
    assert list_texts(page) == ["seen", "by", "all"]
    assert not read_text_layer(page).is_ocr


def test_a_filled_field_is_read(tmp_path):
    field = (
        "<< /Type /Annot /Subtype /Widget /FT /Tx /T (sum) /V (418.20) /DA (/F1 10 Tf 0 g) /Rect [200 590 300 610] >>"
    )
    page = make_page(tmp_path / "a.pdf", show("Sum", 100, 600), f"/Annots [{field}]")
    assert list_texts(page) == ["Sum", "418.20"]


@pytest.mark.parametrize("content", [SCAN + show("read by OCR", 72, 600, mode=3), show("read by OCR", 72, 600) + SCAN])
def test_text_that_is_hidden_on_a_scan_is_an_ocr_layer(tmp_path, content):
    page = make_page(tmp_path / "a.pdf", content)
    assert read_text_layer(page).is_ocr
    assert list_texts(page) == ["read", "by", "OCR"]


@pytest.mark.parametrize("content", ["", SCAN, SCAN + show("Received on 3 May", 72, 400)])
def test_a_blank_page_or_a_scan_with_at_most_a_stamp_has_no_layer(tmp_path, content):
    assert read_text_layer(make_page(tmp_path / "a.pdf", content)) is None


@pytest.mark.parametrize("first_code", [0xE000, 0xE0])
def test_a_garbled_layer_is_none(tmp_path, first_code):
    characters = {letter: chr(first_code + index) for index, letter in enumerate("abcdef")}
    assert read_text_layer(make_page(tmp_path / "a.pdf", show_lines(["a faded cab"]), characters=characters)) is None


def test_a_picture_has_no_layer(tmp_path):
    Image.new("RGB", (20, 20)).save(tmp_path / "a.png")
    assert read_text_layer(open_media(tmp_path / "a.png")[0]) is None
