"""`torch.cuda` for the pretend GPU. It cannot be taken out again, so it needs a process of its own.

It shows mixed devices, CUDA-only branches, syncs and what a graph may not capture. It shows nothing of real kernels,
their speed or their memory.
"""

import gc
import os
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import torch

from tests.engine.pretend_gpu import tensors

L4, T4 = (8, 9), (7, 5)
card = SimpleNamespace(capability=L4, count=1, free_bytes=24 * 10**9)  # a test may change these


state = SimpleNamespace(workspace=0, stream=None, spoils_captures=False)


class Graph:
    """As in CUDA, a replay runs no Python: only the same operations on the same memory.

    As in torch 2.12 to 2.14, destroying a graph frees the cuBLAS workspace that the other graphs have recorded.
    """

    def __init__(self):
        self.tape = []
        self.workspace = None

    def reset(self):
        if self.workspace is not None:
            state.workspace += 1
        self.workspace = None

    __del__ = reset

    def pool(self):
        return 0, 1

    def replay(self):
        if self.workspace != state.workspace:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        tensors.operations["graph"] += 1
        with torch._C.DisableTorchFunction(), torch.utils._python_dispatch._disable_current_modes():
            for function, args, kwargs, captured in self.tape:
                results = tensors.tensors_in(function(*args, **kwargs))
                for old, new in zip(tensors.tensors_in(captured), results, strict=True):
                    if tensors.address_of(old) != tensors.address_of(new):
                        old.copy_(new)


@contextmanager
def _capturing(graph, stream=None, **_):
    """As in torch, a capture that fails at its end does not leave its stream."""
    previous_stream, state.stream = state.stream, stream
    graph.workspace = state.workspace
    tensors.this_thread.tape = graph.tape
    try:
        yield
    finally:
        tensors.this_thread.tape = None
    if state.spoils_captures:
        raise RuntimeError("operation failed due to a previous error during capture")
    state.stream = previous_stream


@contextmanager
def _on_stream(stream):
    previous_stream, state.stream = state.stream, stream
    try:
        yield
    finally:
        state.stream = previous_stream


class _Stream:
    def wait_stream(self, other):
        pass


def _properties(gpu=0):
    major, minor = card.capability
    sizes = {"total_memory": 24 * 10**9, "multi_processor_count": 58, "memory_clock_rate": 6_251_000}
    return SimpleNamespace(
        name="Pretend GPU", uuid=f"pretend-{gpu}", major=major, minor=minor, **sizes, memory_bus_width=192
    )


def _nothing(*args, **kwargs):
    return None


_FUNCTIONS = {
    "is_available": lambda: True,
    "device_count": lambda: card.count,
    "current_device": lambda: 0,
    "get_device_name": lambda gpu=0: "Pretend GPU",
    "get_device_capability": lambda gpu=0: card.capability,
    "get_device_properties": _properties,
    "get_arch_list": lambda: ["sm_75", "sm_80", "sm_90"],
    "mem_get_info": lambda gpu=0: (card.free_bytes, _properties().total_memory),
    "memory_reserved": lambda gpu=0: 0,
    "memory_stats": lambda gpu=0: {},
    "memory_allocated": lambda gpu=0: 0,
    "is_current_stream_capturing": lambda: tensors.this_thread.tape is not None,
    "CUDAGraph": Graph,
    "graph": _capturing,
    "Stream": _Stream,
    "current_stream": _Stream,
    "stream": _on_stream,
    "graph_pool_handle": lambda: (0, 1),
    **dict.fromkeys(("_exchange_device", "_maybe_exchange_device"), lambda gpu: 0),
    **dict.fromkeys(("_lazy_init", "empty_cache", "set_device"), _nothing),
    "synchronize": lambda gpu=0: tensors.note_sync("synchronize"),
}
_entered = []  # or the modes would be left when it is collected


def install():
    # These two look for a real GPU's libraries if they are imported once there seems to be one.
    from vlmdemo.engine.local.linear.nf4 import import_bitsandbytes

    import_bitsandbytes()
    import peft  # noqa: F401

    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    for name, function in _FUNCTIONS.items():
        setattr(torch.cuda, name, function)
    run = threading.Thread.run

    def run_on_gpu(thread):
        with tensors.modes():
            run(thread)

    threading.Thread.run = run_on_gpu
    gc.freeze()  # as in conftest.py
    _entered.append(tensors.modes())
    _entered[-1].__enter__()
