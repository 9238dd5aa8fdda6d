"""Sequences that decode together, or in a graph, move into the rows of one cache whose addresses stay the same."""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from vlmdemo.engine.local.reuse.kv import KVCache


class SharedCache:
    def __init__(self) -> None:
        # For each layer, [keys and values, rows, heads, capacity + 1, width]. Idle rows write to the last slot.
        self.buffers: list[Tensor] = []
        self.rows = self.capacity = 0
        self.graphs: dict[tuple[int, int], Any] = {}  # by rows and length, or None where it was slower
        self._owners = WeakValueDictionary[int, KVCache]()

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers)

    def reserve(self, like: KVCache, rows: int, capacity: int, most_bytes: Callable[[], int]) -> bool:
        """Returns whether there is the room. It keeps its earlier size too where it can, to be replaced less often."""
        if rows <= self.rows and capacity <= self.capacity:
            return True
        sizes = (max(rows, self.rows), max(capacity, self.capacity)), (rows, capacity)
        fitting = [size for size in sizes if size[0] * size[1] * like.nbytes / like.capacity <= most_bytes()]
        if fitting:
            self.clear()
            rows, capacity = fitting[0]
            self.buffers = [
                each.new_zeros(2, rows, each.shape[1], capacity + 1, each.shape[3]) for each in like.buffers
            ]
            self.rows, self.capacity = rows, capacity
        return bool(fitting)

    def place(self, caches: Sequence[KVCache], rows: int) -> list[int]:
        """Each cache's row, all among the first `rows`. One that is there already stays."""
        placed = {kv.row for kv in caches}
        free = sorted((row for row in range(rows) if row not in placed), key=lambda row: self._owner(row) is not None)
        for kv in caches:
            if kv.row is None or kv.row >= rows:
                self._vacate(row := free.pop(0))
                kv.move_to([buffer[:, row, :, :-1] for buffer in self.buffers], row)
                self._owners[row] = kv
        return [kv.row for kv in caches if kv.row is not None]

    @torch.inference_mode()
    def clear(self) -> None:
        for row in range(self.rows):
            self._vacate(row)
        self.abandon()

    def abandon(self) -> None:
        """Needs no memory. The owners keep their views, to which no graph writes again."""
        for kv in self._owners.values():
            kv.row = None
        self.buffers, self.rows, self.capacity = [], 0, 0
        self.graphs.clear()
        self._owners.clear()

    def _owner(self, row: int) -> KVCache | None:
        kv = self._owners.get(row)
        return kv if kv is not None and kv.row == row else None

    def _vacate(self, row: int) -> None:
        if (kv := self._owner(row)) is not None:
            kv.resize(min(kv.capacity, kv.length + kv.block))
