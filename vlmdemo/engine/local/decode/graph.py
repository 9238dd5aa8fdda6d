"""The lean step recorded once and replayed, which spares a GPU the launch of each operation."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from vlmdemo.engine.local.decode.batched import forward, rows_of
from vlmdemo.engine.local.decode.lean import LeanStep, Row
from vlmdemo.engine.local.reuse.shared import SharedCache

# Takes a step that reads and writes fixed tensors, and returns one that does the same faster.
Recorder = Callable[[Callable[[], Tensor], torch.device], Callable[[], Tensor]]

_SHORTEST = 512


class CudaRecorder:
    """Its graphs share their working memory, since only one runs at a time."""

    def __init__(self) -> None:
        self._first: Any = None

    def __call__(self, step: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
        with torch.cuda.device(device):
            stream, graph = _side_stream(device), torch.cuda.CUDAGraph()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                step()  # libraries set up their workspaces on first use, which cannot be recorded
            torch.cuda.current_stream().wait_stream(stream)
            # Meanwhile another thread may load a model, or ask for the free memory.
            pool = self._first and self._first.pool()
            with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                logits = step()
        self._first = self._first or graph

        def replay() -> Tensor:
            with torch.cuda.device(device):
                graph.replay()
            return logits

        return replay


@cache
def _side_stream(device: torch.device) -> Any:
    return torch.cuda.Stream()


def bucket_of(rows: Sequence[Row]) -> tuple[int, int]:
    """The rows and the length of the graph that serves them."""
    return 1 << (len(rows) - 1).bit_length(), length_bucket(max(row.kv.length for row in rows) + 2)


def length_bucket(tokens: int) -> int:
    """512, 768, 1024, 1536 and so on, so that at most a third of what attention reads is padding."""
    whole = max(1 << (tokens - 1).bit_length(), _SHORTEST)
    return whole * 3 // 4 if _SHORTEST < tokens <= whole * 3 // 4 else whole


class GraphStep:
    """Good for as long as the shared cache keeps its buffers."""

    def __init__(self, lean: LeanStep, shared: SharedCache, bucket: tuple[int, int], record: Recorder) -> None:
        (rows, length), buffers = bucket, shared.buffers
        self._place, self._rows, self._idle = shared.place, rows, (0, 0, shared.capacity)
        inputs = self._inputs = torch.tensor([self._idle] * rows, device=buffers[0].device)
        self._replay = record(lambda: forward(lean, buffers, inputs.T, length), inputs.device)

    def __call__(self, rows: Sequence[Row]) -> Tensor:
        numbers, inputs = self._place([row.kv for row in rows], self._rows), [self._idle] * self._rows
        for number, row in zip(numbers, rows, strict=True):
            inputs[number] = row.token, row.position, row.kv.length
        self._inputs.copy_(torch.tensor(inputs), non_blocking=True)
        return rows_of(self._replay(), numbers)
