"""The benchmark of video reading: from a clip's path to evenly spaced RGB frames, by our reader and by decord."""

import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import av
import numpy as np
from PIL import Image

from vlmdemo.cli.bench.measures import Samples, Skipped
from vlmdemo.cli.bench.work import PHOTO
from vlmdemo.media import Clip, open_media

_SIZE = 1280, 720
_FPS = 30
_SECONDS = 120
_FRAMES_READ = 32
_MIN_RUNS = 3
# The pan follows a sine across and a cosine down, at these frames a radian.
_PAN_X_FRAMES = 90
_PAN_Y_FRAMES = 140


def write_clip(path: Path, seconds: int = _SECONDS, size: tuple[int, int] = _SIZE) -> None:
    """Write a clip that pans across the photo, with x264's usual B-frames and key-frame interval."""
    width, height = size
    # The frames are cut from a picture that is already in YUV 4:2:0, where the two colour planes have half the size.
    scene = np.asarray(Image.open(PHOTO).convert("YCbCr").resize((2 * width, 2 * height), Image.Resampling.BICUBIC))
    luma = scene[..., 0].copy()
    chroma = scene[::2, ::2, 1:].transpose(2, 0, 1).copy()
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", _FPS, {"preset": "superfast"}, width=width, height=height)
        stream.thread_type = "AUTO"
        for number in range(seconds * _FPS):
            # The frame's corner, in the colour planes' pixels.
            x = int(width / 4 * (1 + np.sin(number / _PAN_X_FRAMES)))
            y = int(height / 4 * (1 + np.cos(number / _PAN_Y_FRAMES)))
            frame_luma = luma[2 * y : 2 * y + height, 2 * x : 2 * x + width]
            frame_chroma = chroma[:, y : y + height // 2, x : x + width // 2]
            planes = np.concatenate([frame_luma, frame_chroma.reshape(-1, width)])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(planes, format="yuv420p")))
        container.mux(stream.encode())


def measure(path: Path, runs: int, seconds: int = _SECONDS) -> tuple[Samples, Samples | Skipped]:
    """Write a clip to the path, and return our samples and decord's for reading it."""
    write_clip(path, seconds)
    frame_numbers = np.linspace(0, seconds * _FPS - 1, _FRAMES_READ).round().astype(int).tolist()

    def read_with_ours() -> None:
        (clip,) = open_media(path)
        assert isinstance(clip, Clip)
        list(clip.load_frames(frame_numbers))

    our_samples = _time_reading(read_with_ours, runs)
    if find_spec("decord") is None:
        return our_samples, Skipped("decord is not installed.")
    import decord

    return our_samples, _time_reading(lambda: decord.VideoReader(str(path)).get_batch(frame_numbers).asnumpy(), runs)


def _time_reading(read: Callable[[], object], runs: int) -> Samples:
    durations = []
    for _ in range(max(runs, _MIN_RUNS)):
        began = time.perf_counter()
        read()
        durations.append(time.perf_counter() - began)
    return {"video_read": durations}
