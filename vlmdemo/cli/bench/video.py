"""From a clip's path to evenly spaced RGB frames, by our reader and by decord."""

import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import av
import numpy as np
from PIL import Image

from vlmdemo.cli.bench.measures import PHOTO, Samples, Skipped
from vlmdemo.media import Clip, open_media

_SIZE, _FPS, _SECONDS, _FRAMES = (1280, 720), 30, 120, 32


def write_clip(path: Path, seconds: int = _SECONDS, size: tuple[int, int] = _SIZE) -> None:
    """A pan across the photo, with x264's usual B-frames and key-frame interval."""
    width, height = size
    scene = np.asarray(Image.open(PHOTO).convert("YCbCr").resize((2 * width, 2 * height), Image.Resampling.BICUBIC))
    luma, colours = scene[..., 0].copy(), scene[::2, ::2, 1:].transpose(2, 0, 1).copy()
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", _FPS, {"preset": "superfast"}, width=width, height=height)
        stream.thread_type = "AUTO"
        for number in range(seconds * _FPS):
            x, y = int(width / 4 * (1 + np.sin(number / 90))), int(height / 4 * (1 + np.cos(number / 140)))
            planes = luma[2 * y :, 2 * x :][:height, :width], colours[:, y:, x:][:, : height // 2, : width // 2]
            picture = np.concatenate([plane.reshape(-1, width) for plane in planes])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="yuv420p")))
        container.mux(stream.encode())


def measure(path: Path, runs: int, seconds: int = _SECONDS) -> tuple[Samples, Samples | Skipped]:
    write_clip(path, seconds)
    numbers = np.linspace(0, seconds * _FPS - 1, _FRAMES).round().astype(int).tolist()

    def ours() -> None:
        (clip,) = open_media(path)
        assert isinstance(clip, Clip)
        list(clip.frames(numbers))

    mine = _timed(ours, runs)
    if find_spec("decord") is None:
        return mine, Skipped("decord is not installed.")
    import decord

    return mine, _timed(lambda: decord.VideoReader(str(path)).get_batch(numbers).asnumpy(), runs)


def _timed(read: Callable[[], object], runs: int) -> Samples:
    seconds = []
    for _ in range(max(runs, 3)):
        began = time.perf_counter()
        read()
        seconds.append(time.perf_counter() - began)
    return {"video_read": seconds}
