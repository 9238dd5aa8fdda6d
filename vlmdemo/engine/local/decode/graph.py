"""The lean step as a CUDA graph, which is recorded once and then replayed with a single launch.

A graph has fixed shapes. So there is one for each *bucket*: a number of rows and a cache length, both rounded up.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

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


class CudaRecorder:
    """A `Recorder` for CUDA. Its graphs share one pool of working memory, since only one runs at a time."""

    def __init__(self) -> None:
        self._first_graph: Any = None  # It is kept because it owns the pool.

    def __call__(self, step: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
        """Record the step, and return a function that replays it. Each replay overwrites the same logits tensor."""
        with torch.cuda.device(device):
            stream = _get_recording_stream(device)
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                step()  # Libraries set up their workspaces on first use, which cannot be recorded.
            torch.cuda.current_stream().wait_stream(stream)

            graph = torch.cuda.CUDAGraph()
            pool = self._first_graph.pool() if self._first_graph else None
            # "thread_local" lets another thread load a model or ask for the free memory in the meantime.
            capture = torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local")
            # If a capture is spoilt, torch raises without leaving its stream. The outer context leaves it.
            with torch.cuda.stream(stream), capture:
                logits = step()
        if self._first_graph is None:
            self._first_graph = graph

        def replay() -> Tensor:
            with torch.cuda.device(device):
                graph.replay()
            return logits

        return replay


@cache
def _get_recording_stream(device: torch.device) -> Any:
    """Return the side stream on which graphs are recorded, since CUDA cannot record on the default one."""
    return torch.cuda.Stream()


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

    def __call__(self, rows: Sequence[Row]) -> Tensor:
        """Return the logits, [rows, vocabulary]."""
        cache_rows = self._shared.place([row.kv for row in rows], self._bucket.row_count)
        inputs = [self._filler_input] * self._bucket.row_count
        for cache_row, row in zip(cache_rows, rows, strict=True):
            inputs[cache_row] = row.token, row.position, row.kv.length
        self._inputs.copy_(torch.tensor(inputs), non_blocking=True)
        return select_rows(self._replay(), cache_rows)
