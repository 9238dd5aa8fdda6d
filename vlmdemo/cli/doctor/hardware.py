"""Checks of the device on which models would run, its dtype and its memory."""

import torch

from vlmdemo.cli.doctor.check import Finding
from vlmdemo.core.units import format_bytes, plural
from vlmdemo.engine import gpu_probe
from vlmdemo.engine.checkpoints import resolve_if_known, short_name
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.local.devices import Device
from vlmdemo.families.catalog import FAMILIES


def check_device(device: Device) -> Finding:
    """Describe the device. The check fails if the machine has a GPU that cannot be used."""
    facts = [device.name]
    if device.kind == "cuda":
        major, minor = torch.cuda.get_device_capability(device.gpus[0])
        facts += [f"compute capability {major}.{minor}", f"CUDA {torch.version.cuda}"]
        cards = gpu_probe.list_cards()
        if cards and cards[0].driver:
            facts.append(f"driver {cards[0].driver}")
    elif device.kind == "cpu":
        facts += [torch.backends.cpu.get_cpu_capability(), plural(torch.get_num_threads(), "thread")]
    description = ", ".join(facts)
    if device.warning:
        return Finding(False, f"{description}. {device.warning}")
    return Finding(True, description)


def check_dtype(device: Device) -> Finding:
    """Try a matrix product in the device's dtype, which is the first thing to fail where torch lacks its kernels."""
    size = 64
    torch_device = f"cuda:{device.gpus[0]}" if device.gpus else device.kind
    ones = torch.ones(size, size, dtype=device.preferred_dtype, device=torch_device)
    is_right = bool((ones @ ones == size).all())

    facts = [str(device.preferred_dtype)]
    for family in FAMILIES:
        if device.dtype(family) != device.preferred_dtype:
            facts.append(f"{family.name} takes {device.dtype(family)}")
    facts.append(f"4-bit is {device.four_bit_method}")
    if not is_right:
        facts.append("a matrix product came out wrong")
    return Finding(is_right, "; ".join(facts).replace("torch.", ""))


def check_memory(engine: Engine) -> Finding:
    """Check that the default model fits, at least in 4-bit."""
    pool = engine.pool
    memory = f"{format_bytes(pool.measure_capacity_bytes())} available of {format_bytes(pool.device.total_bytes())}"
    checkpoint = resolve_if_known(engine.default_model)
    if checkpoint is None or checkpoint.server:
        return Finding(True, memory)
    name = short_name(engine.default_model)
    if pool.can_fit(checkpoint, four_bit=False):
        return Finding(True, f"{memory}; {name} fits")
    if pool.can_fit(checkpoint, four_bit=True):
        return Finding(True, f"{memory}; {name} fits only in 4-bit")
    return Finding(False, f"{memory}; {name} does not fit. Close other programs, or choose a smaller one.")
