"""One way to take a step against another, on caches whose tokens stay as they are."""

import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from vlmdemo.engine.local.decode.lean import Row

Step = Callable[[Sequence[Row]], Tensor]

# How far a step's logits may be from the plain step's, relative to their size.
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.08, torch.float16: 0.08}


def measure_error(step: Step, reference: Step, rows: Sequence[Row]) -> float:
    """The caches need room for two more tokens."""
    expected, got = _trial(reference, rows), _trial(step, rows)
    return float(((got - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


def measure_seconds(step: Step, rows: Sequence[Row]) -> float:
    times = []
    for _ in range(3):
        began = time.perf_counter()
        step(rows)[0, 0].item()
        times.append(time.perf_counter() - began)
    return min(times)


def _trial(step: Step, rows: Sequence[Row]) -> Tensor:
    """Two steps, so that the second must read what the first wrote."""
    lengths, logits = [row.kv.length for row in rows], []
    for row in rows:
        for buffer in row.kv.buffers:
            buffer.narrow(2, row.kv.length, 2).zero_()
    try:
        for at in range(2):
            logits.append(step([Row(row.kv, 100 + at, row.position + at) for row in rows]).float())
            for row in rows:
                row.kv.length += 1
    finally:
        for row, length in zip(rows, lengths, strict=True):
            row.kv.length = length
    return torch.cat(logits, dim=1)
