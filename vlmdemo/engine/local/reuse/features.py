"""Vision features by content and settings, encoded step by step."""

from collections.abc import Generator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from vlmdemo.answer import Progress
from vlmdemo.families.layout import Visual
from vlmdemo.families.network import Network, Steps


@dataclass
class _Encoding:
    key: bytes
    steps: Steps
    parts: list[Tensor | None] = field(default_factory=list)  # one for each step done


class Features:
    def __init__(self) -> None:
        self._done: dict[bytes, Tensor] = {}  # least recently used first
        # The encoding that was last interrupted, to go on from there. Only one, as it holds a decoded picture.
        self._paused: _Encoding | None = None
        self._batch_keys: set[bytes] = set()

    @property
    def nbytes(self) -> int:
        return sum(features.nbytes for features in list(self._done.values()))  # the page asks from another thread

    def get(self, key: bytes, network: Network, visual: Visual) -> Generator[Progress, None, Tensor]:
        features = self._done.pop(key, None)
        if features is None:
            features = yield from self._encode(key, network, visual)
        self._done[key] = features
        return features

    def hold_only(self, keys: set[bytes]) -> None:
        """Drop the previous batch cell's features unless this cell uses them."""
        for key in self._batch_keys - keys:
            self._done.pop(key, None)
        self._batch_keys = {key for key in keys if key in self._batch_keys or key not in self._done}

    def trim(self, limit: int) -> None:
        held = self.nbytes
        while self._done and held > limit:
            held -= self._done.pop(next(iter(self._done))).nbytes
        if limit <= 0:
            self._paused = None

    def _encode(self, key: bytes, network: Network, visual: Visual) -> Generator[Progress, None, Tensor]:
        if self._paused and self._paused.key == key:
            encoding, self._paused = self._paused, None
        else:
            encoding = _Encoding(key, network.encode(visual))
        total = visual.layout.groups * len(visual.layout.crops)
        try:
            for done in range(len(encoding.parts), total):
                yield _progress(visual, done, total)
                encoding.parts.append(next(encoding.steps))
        except GeneratorExit:
            if encoding.parts:
                self._paused = encoding
            raise
        return torch.cat([part for part in encoding.parts if part is not None])


def _progress(visual: Visual, done: int, total: int) -> Progress:
    layout = visual.layout
    if layout.frames:
        step = f": frame {done // len(layout.crops) * layout.frames_per_group + 1} of {len(layout.frames)}"
    else:
        step = f": crop {done + 1} of {total}" if total > 1 else ""
    return Progress(f"Looking at {visual.media.name}{step}", done / total if total > 1 else None)
