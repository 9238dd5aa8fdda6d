"""Regions and trimming."""

import pickle
import random

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from tests.support import CAT, COFFEE, DATA, EXAMPLES, frame_number, noise, write_clip
from vlmdemo.core.errors import UserError
from vlmdemo.families.catalog import ONE_OF_EACH_FAMILY, find_release
from vlmdemo.families.plan import plan
from vlmdemo.media import Region, cut_region, open_media, parse_region
from vlmdemo.media.trim import trim_margins


@pytest.mark.parametrize("given", ["10,20,30,40", " 10; 20; 30; 40 ", "[10, 20, 30, 40]", (10.7, 20, 29.2, 40)])
def test_a_region_is_read_as_people_write_it(given):
    assert parse_region(given) == Region((10, 20, 30, 40))


@pytest.mark.parametrize(
    ("box", "span", "said"),
    [
        ("1,2,3", None, "must be X0,Y0,X1,Y1"),
        ("0,0,nan,5", None, "must be X0,Y0,X1,Y1"),
        ("200,200,50,50", None, "not its width and height"),
        ("0.1,0.1,0.5,0.5", None, "not in shares"),
        ("500,0,600,100", None, "outside chelsea.png, which is 451 × 300"),
        (None, "3,1", "end after it begins"),
        (None, "1,3", "has no span of time"),
    ],
)
def test_a_wrong_region_is_named(box, span, said):
    with pytest.raises(UserError, match=said):
        cut_region(open_media(CAT)[0], parse_region(box, span))


def test_a_region_has_the_upright_originals_own_pixels_and_an_identity(tmp_path):
    image, exif = noise((300, 400)), Image.Exif()
    exif[0x0112] = 6
    image.rotate(90, expand=True).save(tmp_path / "a.png", exif=exif)
    (whole,) = open_media(tmp_path / "a.png")
    region = pickle.loads(pickle.dumps(cut_region(whole, Region((20, 330, 400, 390)))))
    assert region.load().tobytes() == image.crop((20, 330, 300, 390)).tobytes()
    assert "past the edge" in region.notes[-1]
    assert len({each.identity for each in (whole, region, cut_region(region, Region((0, 0, 280, 60))))}) == 3


def test_a_region_of_a_pdf_is_rendered_anew_in_its_place():
    page = open_media(DATA / "inputs/two_pages.pdf")[1]
    left, top, right, _ = page.load().convert("L").point(lambda value: 255 * (value < 128)).getbbox()
    region = cut_region(page, Region(box := (left, top, (left + right) // 2, top + 100)))
    image, coarse = region.load(), page.load().crop(box)
    assert image.size == region.size > coarse.size
    assert np.abs(np.asarray(image.resize(coarse.size, Image.Resampling.BOX), int) - np.asarray(coarse)).mean() < 8


@pytest.mark.parametrize("model", ONE_OF_EACH_FAMILY)
def test_a_spans_frames_lie_in_it_and_keep_their_times(tmp_path, model):
    (clip,) = open_media(write_clip(tmp_path / "a.mp4", 100))
    (visual,) = plan(find_release(model).geometry, [cut_region(clip, parse_region(None, "4,7"))], None)
    times = visual.layout.times
    assert 4 == times[0] < 6 < times[-1] < 7
    assert [frame_number(frame) / 10 for frame in visual.media.load_frames(sorted(visual.layout.frames))] == times


def scan(seed, size=(1654, 2339)):
    """Grey grainy paper with specks and a shadow along two edges. Returns it with the bounds of its print."""
    draws, ink = random.Random(seed), Image.new("L", size)
    x, y, font = draws.randint(150, 900), draws.randint(150, 1200), ImageFont.load_default(22)
    ImageDraw.Draw(ink).text((x, y), "\n".join(["Coffee and cake      12.50"] * 14), 200, font)
    ImageDraw.Draw(ink).text((x + 420, y + 600), "7", 200, font)  # a page number, alone
    paper = np.random.default_rng(seed).normal(draws.randint(205, 245), 3, size[::-1])
    paper *= 1 - 0.6 * np.exp(-np.arange(size[0]) / 20)
    paper *= 1 - 0.5 * np.exp(-np.arange(size[1])[::-1, None] / 25)
    specks = Image.new("L", size)
    for _ in range(40):
        ImageDraw.Draw(specks).circle((draws.randrange(size[0]), draws.randrange(size[1])), 1.5, 120)
    pixels = paper - np.asarray(ink) - np.asarray(specks.filter(ImageFilter.GaussianBlur(0.7)))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), ink.getbbox()


@pytest.mark.parametrize("seed", range(4))
def test_trimming_sees_through_a_scanners_grey_specks_and_shadows_and_cuts_no_print(tmp_path, seed):
    image, bounds = scan(seed)
    image.save(tmp_path / "scan.jpg", quality=85)
    room = (np.array(bounds) - trim_margins(open_media(tmp_path / "scan.jpg")[0]).box) * (1, 1, -1, -1)
    assert 0 < room.min() <= room.max() < 60


@pytest.mark.parametrize("path", [CAT, COFFEE, EXAMPLES / "rocket.jpg", DATA / "inputs/one_pixel.png"])
def test_a_picture_with_no_margins_is_not_trimmed_and_says_so(path):
    (media,) = open_media(path)
    (visual,) = plan(find_release(ONE_OF_EACH_FAMILY[0]).geometry, [media], None, trim=True)
    assert visual.media == media
    assert "Not trimmed" in visual.notes[-1].text


@pytest.mark.parametrize(("text", "height"), [("42", 20), ("42", 28), ("7", 34)])
def test_trimming_keeps_a_lone_pale_number(tmp_path, text, height):
    page = Image.new("L", (1654, 2339), 244)
    draw = ImageDraw.Draw(page)
    draw.text((200, 200), "\n".join(["Coffee and cake      12.50"] * 10), 20, font_size=28)
    draw.text((1300, 2000), text, 200, font_size=height)
    page.save(tmp_path / "page.png")
    _, _, right, bottom = trim_margins(open_media(tmp_path / "page.png")[0]).box
    assert 1300 + height < right < 1400
    assert 2000 + height < bottom < 2100
