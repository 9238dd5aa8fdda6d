import os
import pickle
import shutil

import pytest
from PIL import Image

from tests.support import CAT, frame_number, noise
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.media import Clip, open_media, parse_pages


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\xef\xbb\xbf\n<!DOCTYPE HTML><title>Sign in</title><svg ></svg>", "is a web page"),
        (b'<?xml version="1.0"?>\n<svg xmlns="http://www.w3.org/2000/svg"/>', "is an SVG"),
        (b"PK\x03\x04" + bytes(40), "export it as PDF"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b'{"error": "not found"}', "not an image"),
    ],
)
def test_what_is_no_picture_is_named_for_what_it_is(tmp_path, content, cause):
    (tmp_path / "photo.jpg").write_bytes(content)
    with pytest.raises(UserError, match=rf"^photo\.jpg .*{cause}"):
        open_media(tmp_path / "photo.jpg")


def test_what_is_no_file(tmp_path):
    os.mkfifo(tmp_path / "pipe.png")
    for name, cause in (("absent.png", "no such file"), ("pipe.png", "is a pipe"), (".", "is a folder")):
        with pytest.raises(UserError, match=cause):
            open_media(tmp_path / name)


@pytest.mark.parametrize("name", ["clip.png", "clip.txt", "clip", "clip.m3u8", "%d.jpg", "concat:clip.mp4"])
def test_the_name_has_no_say(tmp_path, clip_path, name):
    (clip,) = pickle.loads(pickle.dumps(open_media(shutil.copy(clip_path, tmp_path / name))))
    assert isinstance(clip, Clip) and frame_number(next(clip.load_frames([7]))) == 7


def test_a_picture_cut_short_is_refused_when_opened(tmp_path):
    (tmp_path / "half.png").write_bytes(CAT.read_bytes()[:100_000])
    with pytest.raises(UserError, match=r"half\.png is damaged or cut short"):
        open_media(tmp_path / "half.png")


def test_text_and_playlists_are_not_videos(tmp_path, clip_path):
    (tmp_path / "notes.txt").write_text("Some words.\n" * 400)
    (tmp_path / "clip.mp4").write_bytes(clip_path.read_bytes())
    (tmp_path / "list.ffconcat").write_text("ffconcat version 1.0\nfile clip.mp4\n")
    (tmp_path / "list.m3u8").write_text(
        f"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:2.5,\n{clip_path}\n#EXT-X-ENDLIST\n"
    )
    for name in ("notes.txt", "list.ffconcat", "list.m3u8"):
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
    assert [page.page for page in open_media(path, Settings(max_pages=2), parse_pages("3-,1"))] == [1, 3]


def test_a_file_rewritten_in_place_is_read_anew(tmp_path):
    for seed in (1, 2):
        noise((8, 8), seed).save(tmp_path / "same.png")
        assert open_media(tmp_path / "same.png")[0].load().tobytes() == noise((8, 8), seed).tobytes()
