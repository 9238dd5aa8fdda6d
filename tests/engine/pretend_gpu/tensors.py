"""Tensors that hold real CPU data, say that they are on a GPU, and are held to CUDA's rules.

The GPU's number is noted on a tensor's storage, so its views, and a parameter made of it, are on that GPU too.
`Placement` answers Python's questions about devices and does the moves. `Rules` sees each operation below that: it
refuses what CUDA would, puts the results on the GPU, and counts.
"""

import mmap
import threading
from collections import Counter
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Operations go by their names without the overload.
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_ONLY_A_SHAPE = {"set_", "view_as", "expand_as", "reshape_as", "is_same_size", "_has_compatible_shallow_copy_type"}
# The host waits for these, to learn a value or the size of the result.
_WAITING = {"item", "_local_scalar_dense", "is_nonzero", "equal", "nonzero", "masked_select", "_unique2", "bincount"}

operations, syncs = Counter(), Counter()  # by name, on all threads


class _ThisThread(threading.local):
    moving = False
    tape = None  # a list, while a graph is being captured


this_thread = _ThisThread()


def gpu_of(tensor):
    """None for the CPU."""
    with torch._C.DisableTorchFunction():
        return None if tensor.is_meta else getattr(tensor.untyped_storage(), "pretend_gpu", None)


def address_of(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()._cdata


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def note_sync(cause, queued=False):
    """An upload that is `queued` does not make the host wait, but a graph would not repeat it either."""
    if this_thread.tape is not None:
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({cause})")
    (operations if queued else syncs)[cause] += 1


@contextmanager
def modes():
    """They hold for one thread."""
    with Placement(), Rules():
        yield


class Placement(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function in (Tensor.to, Tensor.cuda, Tensor.cpu, Tensor.type_as):
            return _moved(function, *args, **kwargs)
        if function is Tensor.pin_memory:
            return _page_aligned(args[0])
        if args and isinstance(args[0], Tensor) and (gpu := gpu_of(args[0])) is not None:
            if function == Tensor.device.__get__:
                return torch.device("cuda", gpu)
            if function in (Tensor.is_cuda.__get__, Tensor.is_cpu.__get__):
                return function == Tensor.is_cuda.__get__
            if function in (Tensor.numpy, Tensor.__array__):
                raise TypeError(f"can't convert cuda:{gpu} device type tensor to numpy.")
            if function is Tensor.tolist:
                note_sync("tolist")
        if kwargs.get("device") is None or function in (torch.device, torch._C._nn._parse_to):
            return function(*args, **kwargs)
        return _made(function, args, kwargs)


class Rules(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operation.overloadpacket.__name__
        inputs = tensors_in(args, kwargs)
        gpus = {gpu_of(tensor) for tensor in inputs} - {None}
        if this_thread.moving or not gpus or name in _ONLY_A_SHAPE:
            return operation(*args, **kwargs)
        _check(operation, name, args, kwargs)
        if operation is torch.ops.aten.bmm.dtype:  # Only CUDA has this form.
            operation = _WideningProduct()
        result = operation(*args, **kwargs)
        known = {address_of(tensor) for tensor in inputs}
        new = [tensor for tensor in tensors_in(result) if address_of(tensor) not in known]
        for tensor in new:
            _place(tensor, min(gpus))
        if new or operation._schema.is_mutable:  # a view launches nothing
            _launched(name, operation, args, kwargs, result)
        return result


class _WideningProduct:
    _schema = torch.ops.aten.bmm.dtype._schema

    def __call__(self, left, right, out_dtype):
        return torch.bmm(left.to(out_dtype), right.to(out_dtype))


def _check(operation, name, args, kwargs):
    inputs = tensors_in(args, kwargs)
    if name == "copy_":
        if gpu_of(args[0]) != gpu_of(args[1]) and args[1].ndim + (gpu_of(args[0]) is None):
            note_sync("copy_", gpu_of(args[1]) is None and (any(args[2:]) or kwargs.get("non_blocking")))
        return
    # A CPU tensor may be a single number, or an index into a tensor on the GPU. It is never written to.
    indices = tensors_in(args[1]) if name in _INDEXING else []
    exempt = [each for each in inputs if gpu_of(each) is None and (not each.ndim or any(each is at for at in indices))]
    strict = [each for each in inputs if not any(each is other for other in exempt)]
    if operation._schema.is_mutable:
        strict.append(inputs[0])
    if len({gpu_of(each) for each in strict}) > 1:
        places = [f"{'cpu' if gpu_of(each) is None else f'cuda:{gpu_of(each)}'} {list(each.shape)}" for each in inputs]
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {', '.join(places)}")
    if any(isinstance(value, torch.Generator | torch.ScriptObject) for value in (*args, *kwargs.values())):
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    if name in _WAITING or (name == "repeat_interleave" and len(inputs) + (args[1:] == ()) > 1):
        note_sync(name)
    elif any(gpu_of(index) is None or index.dtype == torch.bool for index in indices):
        note_sync("index")


def _launched(name, function, args, kwargs, result):
    operations[name] += 1
    if this_thread.tape is not None:
        this_thread.tape.append((function, args, kwargs, result))


def _place(tensor, gpu):
    with torch._C.DisableTorchFunction():
        if not tensor.is_meta:
            tensor.untyped_storage().pretend_gpu = gpu
    return tensor


def _as_device(given):
    return torch.device("cuda", given) if isinstance(given, int) else torch.device(given)


def _number(device):
    return device.index or 0 if device.type == "cuda" else None


def _made(function, args, kwargs):
    """The result of a call that names a device."""
    device = _as_device(kwargs["device"])
    if device.type == "meta":
        return function(*args, **kwargs)
    if function in (torch.as_tensor, torch.asarray) and isinstance(args[0], Tensor):
        return _moved(Tensor.to, args[0], device=device, dtype=kwargs.get("dtype"))
    gpu, kwargs = _number(device), kwargs | {"device": "cpu"}
    if gpu is not None and function in (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor):
        note_sync("upload")
    with _unchecked():
        result = function(*args, **kwargs)
    if gpu is not None and "empty" not in function.__name__ and "tensor" not in function.__name__:
        _launched(function.__name__, function, args, kwargs, result)
    for tensor in tensors_in(result):
        _place(tensor, gpu)
    return result


def _moved(function, tensor, *args, copy=False, **kwargs):
    source = gpu_of(tensor)
    if function is Tensor.cpu:
        device, dtype = torch.device("cpu"), None
    elif function is Tensor.cuda:
        device, dtype = _as_device(args[0] if args else kwargs.get("device") or 0), None
    elif args and isinstance(other := args[0], Tensor):
        device, dtype = other.device if gpu_of(other) is None else _as_device(gpu_of(other)), other.dtype
    else:
        args = [_as_device(each) if type(each) is int else each for each in args]
        kwargs |= {"device": _as_device(kwargs["device"])} if kwargs.get("device") is not None else {}
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
    if tensor.is_meta or (device and device.type == "meta"):
        return Tensor.to(tensor, device=device, dtype=dtype)
    with torch._C.DisableTorchFunctionSubclass():
        if device is None or _number(device) == source:
            return Tensor.to(tensor, dtype=dtype, copy=copy)
        note_sync("download" if device.type == "cpu" else "upload", source is None and kwargs.get("non_blocking"))
        with _unchecked():  # always a copy, or the source would move too
            return _place(Tensor.to(tensor, dtype=dtype, copy=True), _number(device))


def _page_aligned(tensor):
    """As pinned memory is, which `spaces` relies on to read its packed weights with O_DIRECT."""
    pinned = torch.frombuffer(mmap.mmap(-1, max(tensor.nbytes, 8)), dtype=tensor.dtype)[: tensor.numel()]
    return pinned.view(tensor.shape).copy_(tensor)


@contextmanager
def _unchecked():
    before, this_thread.moving = this_thread.moving, True
    try:
        yield
    finally:
        this_thread.moving = before
