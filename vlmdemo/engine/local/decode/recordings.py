"""Records CUDA graphs, and owns all that this process has recorded, so that they are only ever destroyed together.

Graphs that were recorded on one stream share cuBLAS's workspace for it. From torch 2.12 to 2.14, destroying any of them
frees that workspace, and the others then write to memory that is no longer theirs. So a graph that is no longer needed
stays here until all are destroyed, after which those that are needed are recorded again.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, Protocol
from weakref import WeakSet

import torch
from torch import Tensor

from vlmdemo.engine.local.torch_lock import torch_lock


class GraphUser(Protocol):
    """Something that replays one graph."""

    def retire(self) -> None:
        """Make sure that the graph is not replayed again."""


users: WeakSet[GraphUser] = WeakSet()
_graphs: list[Any] = []
# A card's graphs share one pool of working memory, since only one runs at a time. So an unused graph costs little.
_pools: dict[torch.device, Any] = {}


def record_cuda_graph(step: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """Record the step, and return a function that replays it. Each replay overwrites the same logits tensor."""
    with torch.cuda.device(device):
        stream = _get_recording_stream(device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()  # Libraries set up their workspaces on first use, which cannot be recorded.
        torch.cuda.current_stream().wait_stream(stream)

        graph = torch.cuda.CUDAGraph()
        _graphs.append(graph)
        # A spoilt capture leaves its pool unusable, so the pool is put back only after a good one.
        pool = _pools.pop(device, None) or torch.cuda.graph_pool_handle()
        # "thread_local" lets another thread load a model or ask for the free memory in the meantime.
        capture = torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local")
        # If a capture is spoilt, torch raises without leaving its stream. The outer context leaves it.
        with torch.cuda.stream(stream), capture:
            logits = step()
        _pools[device] = pool

    def replay() -> Tensor:
        with torch.cuda.device(device):
            graph.replay()
        return logits

    return replay


def destroy_graphs_if_unused(min_unused: int) -> None:
    """Destroy every graph, if at least so many of them are no longer used."""
    if len(_graphs) - len(users) < min_unused:
        return
    with torch_lock:
        for user in list(users):
            user.retire()
        users.clear()
        _pools.clear()
        while _graphs:
            _graphs.pop().reset()


@cache
def _get_recording_stream(device: torch.device) -> Any:
    """Return the side stream on which graphs are recorded, since CUDA cannot record on the default one."""
    return torch.cuda.Stream()
