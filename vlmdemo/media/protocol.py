"""What passes between the app and a decoding worker."""

from typing import NamedTuple

ALIVE, ITEM, DONE, FAILED = "alive", "item", "done", "failed"


class Job(NamedTuple):
    name: str  # of the file, for errors
    work: bytes  # a pickled generator function, which the app never unpickles, so that it loads no decoder
    seconds: float  # the longest that the worker may stay silent
    max_pixels: int
    arguments: tuple[object, ...] = ()
