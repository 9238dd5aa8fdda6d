"""The lean step as a CUDA graph, which is recorded once and then replayed with a single launch.

A graph has fixed shapes. So there is one for each *bucket*: a number of rows and a cache length, both rounded up.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vlmdemo.engine.local.decode import recordings
from vlmdemo.engine.local.decode.batched import forward_on_shared_cache, select_rows
from vlmdemo.engine.local.decode.checks import TRIAL_STEPS
from vlmdemo.engine.local.decode.lean import LeanStep, Row
from vlmdemo.engine.local.reuse.shared import SharedCache

# record(step, device) takes a function that reads and writes fixed tensors, and returns one that replays it.
Recorder = Callable[[Callable[[], Tensor], torch.device], Callable[[], Tensor]]

_MIN_LENGTH = 512


class Bucket(NamedTuple):
    """The shape that a graph is recorded for."""

    row_count: int
    length: int  # The tokens of each cache row that attention reads.


def choose_bucket(rows: Sequence[Row]) -> Bucket:
    """Return the smallest bucket that holds these sequences, with room for the steps that check a new graph."""
    longest = max(row.kv.length for row in rows)
    return Bucket(_round_up_to_power_of_two(len(rows)), round_up_length(longest + TRIAL_STEPS))


def round_up_length(tokens: int) -> int:
    """Round up to 512, 768, 1024, 1536 and so on, so that at most a third of what attention reads is padding."""
    if tokens <= _MIN_LENGTH:
        return _MIN_LENGTH
    power_of_two = _round_up_to_power_of_two(tokens)
    three_quarters = power_of_two * 3 // 4
    return three_quarters if tokens <= three_quarters else power_of_two


def _round_up_to_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


class GraphStep:
    """The recorded step of one bucket. It is valid for as long as the shared cache keeps its buffers."""

    def __init__(self, lean: LeanStep, shared: SharedCache, bucket: Bucket, record: Recorder) -> None:
        buffers = shared.buffers
        self._shared = shared
        self._bucket = bucket
        # A graph computes every cache row, so unused rows get this token, position and write index. The index is that
        # of the spare place past the capacity, which nothing reads.
        self._filler_input = (0, 0, shared.capacity)
        inputs = torch.tensor([self._filler_input] * bucket.row_count, device=buffers[0].device)
        self._inputs = inputs
        self._replay = record(lambda: forward_on_shared_cache(lean, buffers, inputs.T, bucket.length), inputs.device)
        recordings.users.add(self)

    def retire(self) -> None:
        """Take this graph out of use, so that its bucket is recorded again when it is next needed."""
        if self._shared.graphs.get(self._bucket) is self:
            del self._shared.graphs[self._bucket]

    def __call__(self, rows: Sequence[Row]) -> Tensor:
        """Return the logits, [rows, vocabulary]."""
        cache_rows = self._shared.place([row.kv for row in rows], self._bucket.row_count)
        inputs = [self._filler_input] * self._bucket.row_count
        for cache_row, row in zip(cache_rows, rows, strict=True):
            inputs[cache_row] = row.token, row.position, row.kv.length
        self._inputs.copy_(torch.tensor(inputs), non_blocking=True)
        return select_rows(self._replay(), cache_rows)
