import re
import subprocess
import sys
from importlib.util import find_spec

import av
import numpy as np
import pytest
from PIL import Image

from tests.support import DATA, EXAMPLES, frame_number, numbered_frame, write_clip
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.families.catalog import find_release
from vlmdemo.families.plan import plan
from vlmdemo.media import files, open_media

DECORD = Settings(video_reader="decord")
WANTED = [0, 1, 11, 12, 12, 13, 50, 51, 97, 119]
needs_decord = pytest.mark.skipif(find_spec("decord") is None, reason="decord has no wheel for this platform")


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("b_frames.mp4", "libx264", {"g": "12", "bf": "3"}),
        ("open_gop.mp4", "libx264", {"x264-params": "open-gop=1:keyint=12:scenecut=0"}),
        ("one_keyframe.mkv", "libx264", {"x264-params": "keyint=999:scenecut=0"}),
        ("stream.ts", "libx264", {"g": "12"}),
        ("raw.h264", "libx264", {"g": "12"}),
        ("old.avi", "mpeg4", {"g": "12", "bf": "2"}),
        ("web.webm", "libvpx", {"g": "12"}),
    ],
)
def test_frames_are_exactly_those_asked_for(tmp_path, name, codec, options):
    (clip,) = open_media(write_clip(tmp_path / name, 120, 25, codec, **options))
    assert clip.timeline.count == 120
    assert clip.timeline.fps == 25
    assert [frame_number(frame) for frame in clip.load_frames(WANTED)] == WANTED


def test_a_clock_that_does_not_start_at_zero(tmp_path):
    (clip,) = open_media(write_clip(tmp_path / "late.mkv", 30, stamps=range(500, 530), g="5"))
    assert clip.timeline.duration == pytest.approx(3)
    assert [frame_number(frame) for frame in clip.load_frames([0, 17, 29])] == [0, 17, 29]


def test_a_variable_rate_is_sampled_by_presentation_time(tmp_path):
    stamps = [*range(20), 40, 60, 61]  # two busy seconds, then next to nothing
    (clip,) = open_media(write_clip(tmp_path / "screen.mkv", len(stamps), stamps=stamps))
    layout = plan(find_release("allenai/Molmo2-4B").geometry, [clip], None)[0].layout
    assert layout.times[:13] == pytest.approx([step / 2 for step in range(13)])
    assert [frame_number(frame) for frame in clip.load_frames(layout.frames)] == [
        0,
        5,
        10,
        15,
        *[19] * 4,
        *[20] * 4,
        21,
        22,
    ]


@pytest.mark.parametrize("suffix", ["gif", "png", "webp"])
def test_an_animation_is_a_clip_with_its_own_delays(tmp_path, suffix):
    first, *others = map(numbered_frame, range(3))
    first.save(path := tmp_path / f"moving.{suffix}", save_all=True, append_images=others, duration=[200, 1500, 300])
    (clip,) = open_media(path)
    assert clip.timeline.duration == pytest.approx(2)
    indices = [round(time * clip.timeline.fps) for time in (0.1, 0.3, 1.6, 1.8)]
    assert [frame_number(frame) for frame in clip.load_frames(indices)] == [0, 1, 1, 2]


@needs_decord
def test_both_readers_give_the_same_frames_on_h264(tmp_path):
    numbered = write_clip(tmp_path / "clip.mp4", 120, 25, g="12", bf="3")
    assert [frame_number(frame) for frame in open_media(numbered, DECORD)[0].load_frames(WANTED)] == WANTED
    for path in (numbered, EXAMPLES / "ball.mp4", DATA / "inputs" / "phone_rotated.mp4"):
        (ours,), (theirs,) = open_media(path), open_media(path, DECORD)
        assert ours == theirs
        wanted = [index for index in WANTED if index < ours.timeline.count]
        for one, other in zip(ours.load_frames(wanted), theirs.load_frames(wanted), strict=True):
            # Each bundles its own FFmpeg, and their colour conversions round differently.
            assert np.abs(np.asarray(one, int) - np.asarray(other, int)).max() <= 3


@needs_decord
@pytest.mark.parametrize("name", ["av1.mp4", "webcam.webm"])
def test_what_decord_cannot_read_points_back_to_pyav(name):
    with pytest.raises(UserError, match=f"decord cannot read {name}.*PyAV"):
        open_media(DATA / "inputs" / name, DECORD)


def test_choosing_decord_without_it_says_how_to_install_it(monkeypatch, clip_path):
    monkeypatch.setattr(files, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"pip install '\.\[decord\]'"):
        open_media(clip_path, DECORD)


@pytest.mark.parametrize("reader", ["pyav", "decord"])
def test_decord_is_imported_only_when_chosen(clip_path, reader):
    if reader == "decord":
        pytest.importorskip("decord")
    code = (
        "import sys, pathlib; from vlmdemo.media.decoders.probe import probe_file;"
        "from vlmdemo.core.settings import Settings;"
        "(clip,) = probe_file(pathlib.Path(sys.argv[1]), None, Settings(video_reader=sys.argv[2]));"
        "list(clip.read([0]));"
        "print('decord' in sys.modules)"
    )
    said = subprocess.check_output([sys.executable, "-c", code, clip_path, reader], text=True)
    assert said.strip() == str(reader == "decord")


def test_a_seek_heeds_the_encoder_that_the_first_frame_names(tmp_path):
    # FFmpeg decodes 4:4:4 in another way if the first frame names an x264 before build 151, which had a bug.
    path = tmp_path / "new.mp4"
    photo = Image.open(EXAMPLES / "coffee.png").convert("RGB").resize((160, 96))
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 10, {"g": "5", "bf": "0"}, width=160, height=96, pix_fmt="yuv444p")
        for number in range(20):
            container.mux(stream.encode(av.VideoFrame.from_image(photo.rotate(number))))
        container.mux(stream.encode())
    relabelled = tmp_path / "relabelled.mp4"
    relabelled.write_bytes(re.sub(rb"x264 - core \d{3}", b"x264 - core 142", path.read_bytes()))

    (as_new,) = open_media(path)[0].load_frames([15])
    (as_old,) = open_media(relabelled)[0].load_frames([15])
    assert not np.array_equal(as_new, as_old)
