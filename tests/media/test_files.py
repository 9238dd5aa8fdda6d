import json
import pickle

import pytest
from PIL import Image

from tests.support import CAT, DATA, noise
from vlmdemo.errors import UserError
from vlmdemo.media import Clip, open_media
from vlmdemo.settings import Settings

EXPECTED = json.loads((DATA / "inputs" / "expected.json").read_text(encoding="utf-8"))


def quadrants(image):
    return [image.getpixel((image.width * x // 4, image.height * y // 4)) for y in (1, 3) for x in (1, 3)]


@pytest.mark.parametrize("name", [name for name, case in EXPECTED.items() if case["kind"] != "error"])
def test_reads_what_a_viewer_shows(name):
    case, items = EXPECTED[name], pickle.loads(pickle.dumps(open_media(DATA / "inputs" / name)))
    item, image = items[0], items[0].load()
    assert len(items) == case.get("pages", 1)
    assert (image.mode, image.size) == ("RGB", item.size)
    assert list(item.size) == case.get("size", list(item.size))
    assert case["kind"] in ("any", "video" if isinstance(item, Clip) else "image")
    for actual, expected in zip(quadrants(image), case.get("quadrants", ()), strict=False):
        assert actual == pytest.approx(expected, abs=12)
    if "duration" in case:
        assert item.timeline.duration == pytest.approx(case["duration"], abs=0.05)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("empty.png", "is empty"),
        ("login_page.jpg", "is a web page"),
        ("audio_only.mp4", "no video stream"),
        ("cut_short.mp4", "cut short"),
        ("expected.json", "not an image"),
        ("absent.png", "no such file"),
    ],
)
def test_errors_name_the_file_and_the_cause(name, cause):
    with pytest.raises(UserError, match=f"^{name}.*{cause}"):
        open_media(DATA / "inputs" / name)


def test_a_picture_cut_short_is_refused_when_opened(tmp_path):
    (tmp_path / "half.png").write_bytes(CAT.read_bytes()[:100_000])
    with pytest.raises(UserError, match=r"half\.png is damaged or cut short"):
        open_media(tmp_path / "half.png")


def test_text_and_playlists_are_not_videos(tmp_path, clip_path):
    (tmp_path / "notes.txt").write_text("Some words.\n" * 400)
    (tmp_path / "clip.mp4").write_bytes(clip_path.read_bytes())
    (tmp_path / "list.ffconcat").write_text("ffconcat version 1.0\nfile clip.mp4\n")
    for name in ("notes.txt", "list.ffconcat"):
        with pytest.raises(UserError, match="not an image, a PDF or a video"):
            open_media(tmp_path / name)


@pytest.mark.parametrize("suffix", ["tiff", "pdf"])
def test_pages_in_order_and_within_the_limit(tmp_path, suffix):
    first, *others = (Image.new("RGB", (40, 30), (80 * page, 0, 0)) for page in range(3))
    first.save(path := tmp_path / f"scan.{suffix}", save_all=True, append_images=others)
    pages = open_media(path)
    assert [page.name for page in pages] == [f"scan.{suffix}, page {page}" for page in (1, 2, 3)]
    assert [page.load().getpixel((5, 5))[0] for page in pages] == pytest.approx([0, 80, 160], abs=4)
    with pytest.raises(UserError, match="3 pages; the limit is 2"):
        open_media(path, Settings(max_pages=2))


def test_a_file_rewritten_in_place_is_read_anew(tmp_path):
    for seed in (1, 2):
        noise((8, 8), seed).save(tmp_path / "same.png")
        assert open_media(tmp_path / "same.png")[0].load().tobytes() == noise((8, 8), seed).tobytes()
