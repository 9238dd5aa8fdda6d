"""decord as the frame reader, for those who choose it. The timeline still comes from PyAV."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from PIL import Image

from vlmdemo.core.errors import UserError
from vlmdemo.media.items import Size


def check_installed() -> None:
    if find_spec("decord") is None:
        raise UserError(
            "VLMDEMO_VIDEO_READER is decord, which is not installed. "
            "Run pip install '.[decord]' in the project's folder (x86-64 only), or unset the variable."
        )


def decord_reader(path: Path, size: Size) -> Callable[[Sequence[int]], Iterator[Image.Image]]:
    next(_read(path, size, [0]))  # so that a clip it cannot read is refused when it is attached
    return partial(_read, path, size)


def _read(path: Path, size: Size, numbers: Sequence[int]) -> Iterator[Image.Image]:
    import decord

    try:
        reader = decord.VideoReader(str(path))
        for number in numbers:
            yield Image.fromarray(reader[number].asnumpy()).resize(size, Image.Resampling.BICUBIC)
    except (decord.DECORDError, RuntimeError, IndexError) as error:
        raise UserError(
            f"decord cannot read {path.name}; it fails on AV1 and webcam WebM. Unset VLMDEMO_VIDEO_READER to use PyAV."
        ) from error
