"""The device that models would run on, its dtype and its memory."""

import torch

from vlmdemo.core.units import plural, show_bytes
from vlmdemo.engine import gpu_probe
from vlmdemo.engine.checkpoints import resolve_if_known, short_name
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.local.devices import Device
from vlmdemo.families.catalog import FAMILIES


def describe(device: Device) -> tuple[bool, str]:
    facts = [device.name]
    if device.kind == "cuda":
        facts.append("compute capability {}.{}".format(*torch.cuda.get_device_capability(device.gpus[0])))
        facts.append(f"CUDA {torch.version.cuda}")
        facts += [f"driver {card.driver}" for card in gpu_probe.list_cards()[:1] if card.driver]
    elif device.kind == "cpu":
        facts += [torch.backends.cpu.get_cpu_capability(), plural(torch.get_num_threads(), "thread")]
    return not device.warning, ". ".join(filter(None, [", ".join(facts), device.warning]))


def dtype(device: Device) -> tuple[bool, str]:
    """With a product on the device, which is the first thing to fail where its kernels are missing."""
    wanted = device.preferred_dtype
    ones = torch.ones(64, 64, dtype=wanted, device=f"cuda:{device.gpus[0]}" if device.gpus else device.kind)
    right = bool((ones @ ones == 64).all())
    others = [f"{family.name} takes {device.dtype(family)}" for family in FAMILIES if device.dtype(family) != wanted]
    facts = [str(wanted), *others, f"4-bit is {device.four_bit_method}"]
    return right, "; ".join(facts if right else [*facts, "a matrix product came out wrong"]).replace("torch.", "")


def memory(engine: Engine) -> tuple[bool, str]:
    pool, name = engine.pool, short_name(engine.default_model)
    detail = f"{show_bytes(pool.measure_capacity_bytes())} available of {show_bytes(pool.device.total_bytes())}"
    if (checkpoint := resolve_if_known(engine.default_model)) is None or checkpoint.server:
        return True, detail
    if pool.can_fit(checkpoint, False):
        return True, f"{detail}; {name} fits"
    if pool.can_fit(checkpoint, True):
        return True, f"{detail}; {name} fits only in 4-bit"
    return False, f"{detail}; {name} does not fit. Close other programs, or choose a smaller one."
