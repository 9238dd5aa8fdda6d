"""Device logic, against an imitation of torch's CUDA and MPS probes."""

import pytest
import torch

from tests import tiny
from tests.support import CAT, ask, token_ids, user
from vlmdemo.engine import device_kind, devices
from vlmdemo.engine.devices import Device, find_device
from vlmdemo.engine.engine import Engine
from vlmdemo.errors import UserError
from vlmdemo.families import molmo2, qwen3_vl
from vlmdemo.settings import Settings

GB = 10**9


def imitate(monkeypatch, free=(), capability=9, macos=None):
    probes = {
        "is_available": lambda: bool(free),
        "device_count": lambda: len(free),
        "get_device_name": lambda gpu: "Card",
        "get_device_capability": lambda gpu: (capability, 0),
        "mem_get_info": lambda gpu: (free[gpu], 24 * GB),
        "memory_reserved": lambda gpu: 0,
        "memory_allocated": lambda gpu: 0,
    }
    for name, probe in probes.items():
        monkeypatch.setattr(torch.cuda, name, probe)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: macos is not None)
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda major, minor: macos >= major)


@pytest.mark.parametrize(
    ("machine", "asked", "kind", "usual", "for_molmo2"),
    [
        ({}, "auto", "cpu", torch.float32, torch.float32),
        ({}, "float16", "cpu", torch.float16, torch.float32),
        ({"free": [GB]}, "auto", "cuda", torch.bfloat16, torch.bfloat16),
        ({"free": [GB], "capability": 7}, "auto", "cuda", torch.float16, torch.float32),
        ({"macos": 15}, "auto", "mps", torch.bfloat16, torch.bfloat16),
        ({"macos": 13}, "auto", "mps", torch.float16, torch.float32),
    ],
)
def test_dtype_is_sound(monkeypatch, machine, asked, kind, usual, for_molmo2):
    imitate(monkeypatch, **machine)
    device = find_device(Settings(dtype=asked))
    assert (device.kind, device.dtype(qwen3_vl.FAMILY), device.dtype(molmo2.FAMILY)) == (kind, usual, for_molmo2)


def test_one_gpu_where_that_is_enough_or_else_all(monkeypatch):
    imitate(monkeypatch, free=[10 * GB, 20 * GB])
    device = find_device(Settings())
    assert (device.name, device.free_bytes(), device.total_bytes()) == ("2 × Card", 30 * GB, 48 * GB)
    assert device.placement(15 * GB) == {"device_map": "cuda:1"}
    assert device.placement(25 * GB) == {"device_map": "auto", "max_memory": {0: 10 * GB, 1: 20 * GB}}
    assert find_device(Settings(device="cuda:0")).placement(GB) == {"device_map": "cuda:0"}


@pytest.mark.parametrize("asked", ["cuda:1", "mps"])
def test_an_absent_device_is_refused(monkeypatch, asked):
    imitate(monkeypatch, free=[GB])
    with pytest.raises(UserError, match=f"{asked} was asked for"):
        find_device(Settings(device=asked))


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_a_model_that_accelerate_has_split_gives_the_same_tokens(engine, tiny_model, monkeypatch, tmp_path, name):
    """With no second GPU here, the last layer goes to disk, which puts the same hooks on the modules."""
    expected = ask(engine, tiny_model(name), user("What?", CAT))
    network = engine.pool.models[-1].network
    away = f"{network.language_model_path}.layers.1"
    ancestors = {away.rsplit(".", depth)[0] for depth in range(1, 4)} | {""}
    paths = [path for path, _ in network.model.named_modules() if path and path.rpartition(".")[0] in ancestors]
    device_map = {path: "disk" if path == away else "cpu" for path in paths if path not in ancestors}
    monkeypatch.setattr(Device, "placement", lambda *_: {"device_map": device_map, "offload_folder": tmp_path})
    split = Engine(Settings(device="cpu"))
    assert token_ids(ask(split, tiny_model(name), user("What?", CAT))) == token_ids(expected)
    assert hasattr(split.pool.models[0].network.model.get_submodule(away), "_hf_hook")


def test_a_containers_memory_limit_counts(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "_CGROUP", tmp_path)
    (tmp_path / "memory.max").write_text("3000000\n")
    (tmp_path / "memory.stat").write_text("anon 600000\nfile 1500000\nfile_mapped 400000\n")
    assert (Device("cpu").free_bytes(), Device("cpu").total_bytes()) == (2_000_000, 3_000_000)


def test_the_guess_without_torch(monkeypatch, tmp_path):
    monkeypatch.setattr(device_kind.platform, "system", lambda: "Linux")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert [device_kind.guess_device_kind(asked) for asked in ("auto", "cuda:1")] == ["cpu", "cuda"]
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Card'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert device_kind.guess_device_kind("auto") == "cuda"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert device_kind.guess_device_kind("auto") == "cpu"
