"""The lean step recorded once and replayed, which spares a GPU the launch of each operation."""

from collections.abc import Callable

import torch
from torch import Tensor

from vlmdemo.engine.local.decode.lean import LeanStep
from vlmdemo.engine.local.reuse.kv import KVCache

# Takes a step that reads and writes fixed tensors, and returns one that does the same faster.
Recorder = Callable[[Callable[[], Tensor], torch.device], Callable[[], Tensor]]


def record_cuda(step: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    with torch.cuda.device(device):
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()  # libraries set up their workspaces on first use, which cannot be recorded
        torch.cuda.current_stream().wait_stream(stream)
        # Meanwhile the page may ask for the free memory from another thread.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            logits = step()

    def replay() -> Tensor:
        with torch.cuda.device(device):
            graph.replay()
        return logits

    return replay


class GraphStep:
    """Good until the cache's buffers move."""

    def __init__(self, lean: LeanStep, kv: KVCache, record: Recorder) -> None:
        self._lean, self._kv, self._moves = lean, kv, kv.moves
        rotations = self._rotations = lean.rotations(0)
        token = self._token = torch.zeros(1, dtype=torch.long, device=rotations.device)
        slot = self._slot = torch.full_like(token, kv.length)  # recording writes to a slot not yet in use
        self._replay = record(lambda: lean(token, slot, rotations, kv.buffers, None), rotations.device)

    @property
    def is_current(self) -> bool:
        return self._moves == self._kv.moves

    def __call__(self, token: int, position: int) -> Tensor:
        self._token.fill_(token)
        self._slot.fill_(self._kv.length)
        self._rotations.copy_(self._lean.rotations(position))
        self._kv.length += 1
        return self._replay().clone()
