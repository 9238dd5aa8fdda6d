"""Comparing two ways to take a decode step, by their logits and their time. The sequences' tokens are left intact."""

import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from vlmdemo.engine.local.decode.lean import Row

Step = Callable[[Sequence[Row]], Tensor]

# The most that `measure_error` may give for a step that is right, by the model's dtype.
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.08, torch.float16: 0.08}
TRIAL_STEPS = 2  # The second step must read what the first one wrote.
_TRIAL_TOKEN = 100  # Any ordinary token would do.
_TIMED_RUNS = 3


def measure_error(step: Step, reference: Step, rows: Sequence[Row]) -> float:
    """Return how far the step's logits are from the reference's, relative to their norm, in the worst row.

    Each cache must have room for `TRIAL_STEPS` more tokens.
    """
    expected = _run_trial(reference, rows)
    actual = _run_trial(step, rows)
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    return float(errors.max())


def measure_seconds(step: Step, rows: Sequence[Row]) -> float:
    """Return the shortest time that the step takes in a few runs."""
    durations = []
    for _ in range(_TIMED_RUNS):
        began = time.perf_counter()
        step(rows)[0, 0].item()  # Reading a value waits for the GPU.
        durations.append(time.perf_counter() - began)
    return min(durations)


def _run_trial(step: Step, rows: Sequence[Row]) -> Tensor:
    """Return the logits of a few steps, as [rows, steps * vocabulary], and restore the caches' lengths."""
    lengths = [row.kv.length for row in rows]
    # What the other trial wrote is cleared, or a step that wrote nothing would pass.
    for row in rows:
        for buffer in row.kv.buffers:
            buffer.narrow(2, row.kv.length, TRIAL_STEPS).zero_()
    logits = []
    try:
        for offset in range(TRIAL_STEPS):
            trial_rows = [Row(row.kv, _TRIAL_TOKEN + offset, row.position + offset) for row in rows]
            logits.append(step(trial_rows).float())
            for row in rows:
                row.kv.length += 1
    finally:
        for row, length in zip(rows, lengths, strict=True):
            row.kv.length = length
    return torch.cat(logits, dim=1)
