"""The part of a picture that is shown large."""

from PIL import Image

from vlmdemo.media import Region, cut_region, open_media
from vlmdemo.views.framing import find_print_box, trim_for_display


def open_page(folder, print_box):
    image = Image.new("RGB", (1000, 1000), "white")
    image.paste("black", print_box)
    image.save(folder / "page.png")
    return open_media(folder / "page.png")[0]


def test_an_enlarged_region_has_a_margin_but_nothing_that_the_model_did_not_see(tmp_path):
    page = open_page(tmp_path, (400, 480, 780, 520))
    left, top, right, bottom = trim_for_display(cut_region(page, Region((100, 300, 790, 700)))).box
    assert 100 < left < 380
    assert 300 < top < 460
    assert 540 < bottom < 700
    assert right == 790


def test_a_page_opens_on_its_print_and_a_lone_word_is_not_shown_huge(tmp_path):
    left, top, right, bottom = find_print_box(open_page(tmp_path, (480, 490, 520, 510)))
    assert left < 480 < 520 < right
    assert top < 490 < 510 < bottom
    assert 440 < right - left < 500
