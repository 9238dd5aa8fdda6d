"""One input on its way through the vision tower. Its file is decoded on another thread, one step ahead."""

from collections.abc import Iterator
from concurrent.futures import Future
from functools import partial
from hashlib import sha256

import torch
from torch import Tensor

from vlmdemo.engine.answer import Progress
from vlmdemo.engine.background import run_in_thread
from vlmdemo.families.layout import Visual
from vlmdemo.families.network import Network
from vlmdemo.families.pixels import TowerInput

_MOST_VALUES = 2**23  # in one step's pixels, so that large frames still go one at a time
_KNOWN_BYTES = 2**26


class VisionTower:
    """For one prompt. Identical crops and frames, such as blank paper, are encoded once."""

    def __init__(self, network: Network, batch_size: int) -> None:
        self.network, self.batch_size = network, batch_size
        self._known: dict[bytes, Tensor] = {}  # by the pixels' digest, least recently used first

    def __call__(self, runs: list[tuple[bytes, TowerInput]]) -> list[Tensor]:
        known = self._known
        if new := {digest: run for digest, run in runs if digest not in known}:
            known.update(zip(new, self.network.run_tower(list(new.values())), strict=True))
        for digest, _ in runs:
            known[digest] = known.pop(digest)
        outputs, held = [known[digest] for digest, _ in runs], sum(each.nbytes for each in known.values())
        while held > _KNOWN_BYTES and len(known) > 1:
            held -= known.pop(next(iter(known))).nbytes
        return outputs


class Encoding:
    """Any sequence that wants this input may take its next step."""

    def __init__(self, visual: Visual, tower: VisionTower) -> None:
        self._visual, self._read = visual, partial(_read, tower.network.pixels.preprocess(visual), tower.batch_size)
        self._done, self._total = 0, visual.layout.group_count * len(visual.layout.crops)
        self._unpooled: list[Tensor] = []
        self._parts: list[Tensor] = []
        self.reading = run_in_thread(self._read)

    @property
    def is_done(self) -> bool:
        return self._done == self._total

    @property
    def features(self) -> Tensor:
        return torch.cat(self._parts)

    @property
    def progress(self) -> Progress:
        layout, done, total = self._visual.layout, self._done, self._total
        if layout.frames:
            step = f": frame {done // len(layout.crops) * layout.frames_per_group + 1} of {len(layout.frames)}"
        else:
            step = f": crop {done + 1} of {total}" if total > 1 else ""
        return Progress(f"Looking at {self._visual.media.name}{step}", done / total if total > 1 else None)

    def step(self, tower: VisionTower) -> None:
        runs = self.reading.result()
        assert runs, "the processor made fewer crops than the layout has"
        if self._done + len(runs) < self._total:
            self.reading = run_in_thread(self._read)
        for (_, run), output in zip(runs, tower(runs), strict=True):
            self._unpooled.append(output)
            if (part := tower.network.pool_tokens(self._unpooled, run)) is not None:
                self._parts.append(part)
                self._unpooled = []
        self._done += len(runs)

    def fail(self, error: Exception) -> None:
        """A half-done step cannot be gone on from, so any other sequence that waits for it gets the error too."""
        self.reading = Future()
        self.reading.set_exception(error)


def _read(runs: Iterator[TowerInput], count: int) -> list[tuple[bytes, TowerInput]]:
    taken = []
    for run in runs:
        pixels = run["pixels"].contiguous()
        digest = sha256(repr((pixels.shape, run["grid"].tolist() if "grid" in run else ())).encode())
        digest.update(pixels.numpy().data)
        taken.append((digest.digest(), run))
        if len(taken) == count or (len(taken) + 1) * pixels.numel() > _MOST_VALUES:
            break
    return taken
