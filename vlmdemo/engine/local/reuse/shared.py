"""One large KV cache for a model, with a row for each sequence that is decoded in a batch or by a CUDA graph.

A batch needs it so that one operation can attend for all of its sequences. A graph needs it because it replays its
operations on fixed addresses. A sequence still owns its `KVCache`, whose buffers become views of its row.
"""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from vlmdemo.engine.local.reuse.kv import KVCache


class SharedCache:
    """The buffers with their rows, the sequences that occupy them, and the graphs that were recorded on them."""

    def __init__(self) -> None:
        # For each layer, [2 (keys, values), rows, KV heads, capacity + 1, head size]. A graph computes all of its rows,
        # so those with no sequence in this step write to the spare place at the end, where they do no harm.
        self.buffers: list[Tensor] = []
        self.rows = 0
        self.capacity = 0
        # The CUDA graphs by their bucket, (row count, length). None marks one that was slower than using no graph.
        self.graphs: dict[tuple[int, int], Any] = {}
        self._occupants = WeakValueDictionary[int, KVCache]()

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers)

    def reserve(self, example: KVCache, rows: int, capacity: int, get_max_bytes: Callable[[], int]) -> bool:
        """Make room for `rows` sequences of `capacity` tokens, and return whether the memory allowed that.

        `example` is any cache of this model, and gives the shape and dtype. New buffers end all recorded graphs.
        """
        if rows <= self.rows and capacity <= self.capacity:
            return True
        bytes_per_token = example.nbytes / example.capacity
        max_bytes = get_max_bytes()
        # If neither dimension shrinks, the buffers are replaced less often.
        generous_size = max(rows, self.rows), max(capacity, self.capacity)
        for new_rows, new_capacity in (generous_size, (rows, capacity)):
            if new_rows * new_capacity * bytes_per_token <= max_bytes:
                self._allocate(example, new_rows, new_capacity)
                return True
        return False

    def place(self, caches: Sequence[KVCache], rows: int) -> list[int]:
        """Put each cache in one of the first `rows` rows, unless it is in one already. Return each cache's row."""
        taken_rows = {kv.row for kv in caches}
        free_rows = [row for row in range(rows) if row not in taken_rows]
        free_rows.sort(key=lambda row: self._find_occupant(row) is not None)  # An empty row saves a copy.
        for kv in caches:
            if kv.row is None or kv.row >= rows:
                row = free_rows.pop(0)
                self._vacate(row)
                kv.move_to([buffer[:, row, :, :-1] for buffer in self.buffers], row)
                self._occupants[row] = kv
        return [kv.row for kv in caches if kv.row is not None]

    @torch.inference_mode()
    def clear(self) -> None:
        """Copy every sequence out to buffers of its own, and free the shared ones."""
        for row in range(self.rows):
            self._vacate(row)
        self.abandon()

    def abandon(self) -> None:
        """Let go of the buffers and the graphs without copying anything, which is safe even when memory has run out.

        The sequences keep their views of the old buffers, to which no graph will write again.
        """
        for kv in self._occupants.values():
            kv.row = None
        self.buffers = []
        self.rows = 0
        self.capacity = 0
        self.graphs.clear()
        self._occupants.clear()

    def _allocate(self, example: KVCache, rows: int, capacity: int) -> None:
        self.clear()
        buffers = []
        for buffer in example.buffers:
            _, heads, _, head_size = buffer.shape
            buffers.append(buffer.new_zeros(2, rows, heads, capacity + 1, head_size))
        self.buffers = buffers
        self.rows = rows
        self.capacity = capacity

    def _find_occupant(self, row: int) -> KVCache | None:
        """Return the cache that is in this row. One that was placed there may have left since, by being resized."""
        kv = self._occupants.get(row)
        return kv if kv is not None and kv.row == row else None

    def _vacate(self, row: int) -> None:
        """Copy the row's sequence, if it has one, out to buffers of its own."""
        kv = self._find_occupant(row)
        if kv is not None:
            kv.resize(min(kv.capacity, kv.length + kv.block_size))
