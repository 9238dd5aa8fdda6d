"""Device logic, against an imitation of torch's CUDA and MPS probes."""

import re
import sys
from importlib import import_module
from types import SimpleNamespace

import pynvml
import pytest
import torch

from tests import tiny
from tests.support import CAT, ask, token_ids, user
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.engine import gpu_probe
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.local import devices
from vlmdemo.engine.local.devices import Device, find_device
from vlmdemo.engine.local.linear import nf4
from vlmdemo.engine.local.pool import Pool
from vlmdemo.families import molmo2, qwen3_vl
from vlmdemo.ui.model_picker import ModelPicker
from vlmdemo.ui.parts.selector.selector import build_selector_value
from vlmdemo.ui.visitor import Visitor

GB = 10**9


def imitate(monkeypatch, free=(), capability=(9, 0), macos=None, cuda="13.0"):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(gpu_probe, "read_torch_cuda_version", lambda: cuda)
    probes = {
        "is_available": lambda: bool(free),
        "device_count": lambda: len(free),
        "get_device_name": lambda gpu: "Card",
        "get_device_capability": lambda gpu: capability,
        "get_device_properties": lambda gpu: SimpleNamespace(total_memory=24 * GB, uuid=f"card-{gpu}"),
        "get_arch_list": lambda: ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"],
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
        ({"free": [GB], "capability": (7, 5)}, "auto", "cuda", torch.float16, torch.float32),
        ({"macos": 15}, "auto", "mps", torch.bfloat16, torch.bfloat16),
        ({"macos": 13}, "auto", "mps", torch.float16, torch.float32),
    ],
)
def test_dtype_is_sound(monkeypatch, machine, asked, kind, usual, for_molmo2):
    imitate(monkeypatch, **machine)
    device = find_device(Settings(dtype=asked))
    assert device.kind == kind
    assert device.dtype(qwen3_vl.FAMILY) == usual
    assert device.dtype(molmo2.FAMILY) == for_molmo2


def test_one_gpu_where_that_is_enough_or_else_all(monkeypatch):
    imitate(monkeypatch, free=[10 * GB, 20 * GB])
    device = find_device(Settings())
    assert device.name == "2 × Card"
    assert device.free_bytes() == 30 * GB
    assert device.total_bytes() == 48 * GB
    assert device.choose_placement(15 * GB) == {"device_map": "cuda:1"}
    assert device.choose_placement(25 * GB) == {"device_map": "auto", "max_memory": {0: 10 * GB, 1: 20 * GB}}
    assert find_device(Settings(device="cuda:0")).choose_placement(GB) == {"device_map": "cuda:0"}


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
    monkeypatch.setattr(Device, "choose_placement", lambda *_: {"device_map": device_map, "offload_folder": tmp_path})
    split = Engine(Settings(device="cpu"))
    assert token_ids(ask(split, tiny_model(name), user("What?", CAT))) == token_ids(expected)
    assert hasattr(split.pool.models[0].network.model.get_submodule(away), "_hf_hook")


def test_a_containers_memory_limit_counts(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "_CGROUP", tmp_path)
    (tmp_path / "memory.max").write_text("3000000\n")
    (tmp_path / "memory.stat").write_text("anon 600000\nfile 1500000\nfile_mapped 400000\n")
    assert Device("cpu").free_bytes() == 2_000_000
    assert Device("cpu").total_bytes() == 3_000_000


def nvml_card(free_mib=0, used_mib=0, mode=pynvml.NVML_COMPUTEMODE_DEFAULT, mig=None, is_lost=False):
    """`mig` is None for a card that does not support MIG."""
    return SimpleNamespace(free=free_mib * 2**20, used=used_mib * 2**20, mode=mode, mig=mig, is_lost=is_lost)


@pytest.fixture
def driver(monkeypatch):
    """Return a function that installs a stand-in for NVIDIA's driver. Until it is called, the machine has none."""
    monkeypatch.setattr(gpu_probe.platform, "system", lambda: "Linux")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    devices._ask_driver_for_free_bytes.cache_clear()
    sessions = []

    def fail(code):
        raise pynvml.NVMLError(code)

    def install(name="Card", version="580.65.06", capability="8.9", cards=None):
        cards = cards or [nvml_card()]

        def get_capability(index):
            if capability is None:
                fail(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
            return tuple(map(int, capability.split(".")))

        def get_memory(index, version=None):
            reserved = 0 if version == pynvml.nvmlMemory_v2 else 450 * 2**20
            return SimpleNamespace(free=cards[index].free, used=cards[index].used + reserved)

        def get_mig_mode(index):
            if cards[index].mig is None:
                fail(pynvml.NVML_ERROR_NOT_SUPPORTED)
            return [cards[index].mig] * 2

        def get_handle(index):
            return fail(pynvml.NVML_ERROR_GPU_IS_LOST) if cards[index].is_lost else index

        functions = {
            "nvmlInit": lambda: sessions.append("open"),
            "nvmlShutdown": sessions.pop,
            "nvmlSystemGetDriverVersion": lambda: version,
            "nvmlDeviceGetCount": lambda: len(cards),
            "nvmlDeviceGetHandleByIndex": get_handle,
            "nvmlDeviceGetName": lambda index: name,
            "nvmlDeviceGetUUID": lambda index: f"GPU-card-{index}",
            "nvmlDeviceGetCudaComputeCapability": get_capability,
            "nvmlDeviceGetMemoryInfo": get_memory,
            "nvmlDeviceGetComputeMode": lambda index: cards[index].mode,
            "nvmlDeviceGetMigMode": get_mig_mode,
        }
        for function_name, function in functions.items():
            monkeypatch.setattr(pynvml, function_name, function)

    monkeypatch.setattr(pynvml, "nvmlInit", lambda: fail(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))
    yield install
    devices._ask_driver_for_free_bytes.cache_clear()
    assert sessions == []


def test_with_no_driver_there_are_no_cards(driver):
    assert gpu_probe.list_cards() == []
    assert gpu_probe.read_free_bytes() == {}


def test_a_card_is_listed_though_its_old_driver_tells_no_capability(driver):
    driver("K80", "384.81", capability=None)
    assert gpu_probe.list_cards() == [gpu_probe.Card("K80", 384, None)]


def test_free_memory_is_that_which_this_process_could_use(driver):
    cards = [
        nvml_card(1000, mode=pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS),
        nvml_card(1000, mode=pynvml.NVML_COMPUTEMODE_PROHIBITED),
        nvml_card(1000, mig=pynvml.NVML_DEVICE_MIG_ENABLE),
        nvml_card(1000, is_lost=True),
        nvml_card(2000, mig=pynvml.NVML_DEVICE_MIG_DISABLE),
    ]
    driver(cards=cards)
    assert gpu_probe.read_free_bytes() == {"card-0": 1000 * 2**20, "card-1": 0, "card-4": 2000 * 2**20}


def test_the_guess_without_torch(monkeypatch, driver):
    imitate(monkeypatch)
    assert [gpu_probe.guess_device_kind(asked) for asked in ("auto", "cuda:1")] == ["cpu", "cuda"]
    driver()
    assert gpu_probe.guess_device_kind("auto") == "cuda"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpu_probe.guess_device_kind("auto") == "cpu"
    assert find_device(Settings()).warning == ""


def test_torchs_cuda_version_is_read_without_importing_it():
    assert gpu_probe.read_torch_cuda_version() == torch.version.cuda


@pytest.mark.parametrize(
    ("machine", "card", "warning"),
    [
        ({"cuda": None}, ("RTX 4070",), "RTX 4070 is not used: .* built without CUDA.* pip install .*cu130$"),
        ({"cuda": None}, ("RTX 3060", "551.23", "8.6"), "built without CUDA.* pip install .*cu126$"),
        ({}, ("A100", "535.104.05", "8.0"), "driver, version 535, is too old.*580 or newer, or run: .*cu126$"),
        ({}, ("RTX 5090", "570.86", "12.0"), r"too old.*Update the NVIDIA driver to 580 or newer\.$"),
        ({"free": [GB], "capability": (7, 0)}, ("V100", "580.1", "7.0"), r"compute capability, 7\.0.*cu126$"),
        ({"free": [GB], "capability": (3, 7)}, ("K80", "470.1", "3.7"), "so old a card"),
    ],
    ids=["CPU wheel", "CPU wheel and old driver", "old driver", "new card", "old card", "too old a card"],
)
def test_a_card_that_torch_cannot_use_is_named_with_the_cure(monkeypatch, driver, caplog, machine, card, warning):
    imitate(monkeypatch, **machine)
    driver(*card)
    caplog.set_level("WARNING", find_device.__module__)  # a doctor in this process will have raised it
    device = find_device(Settings())
    assert re.search(warning, device.warning), device.warning
    assert device.kind == "cpu"
    assert gpu_probe.guess_device_kind("auto") == "cpu"
    assert caplog.messages == [device.warning]
    picker = ModelPicker(Settings(), Pool(device, None))
    assert build_selector_value(picker, Visitor(), picker.default_model, False)["warning"] == device.warning
    with pytest.raises(UserError, match=warning):
        find_device(Settings(device="cuda"))
    assert find_device(Settings(device="cpu")).warning == ""


def test_idle_gpus_get_no_context_and_the_cache_limit_is_that_of_one(monkeypatch, driver):
    imitate(monkeypatch, free=[0] * 3)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: pytest.fail("this makes a context"))
    in_exclusive_use = nvml_card(20000, 4000, pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS)
    driver(cards=[nvml_card(1000, 23000), in_exclusive_use, nvml_card(9000)])
    device = find_device(Settings())
    assert device.free_bytes() == 10_000 * 2**20
    assert device.choose_placement(GB) == {"device_map": "cuda:2"}
    assert Pool(device, None).cache_limit_bytes == 2.4 * GB


def test_an_idle_model_leaves_before_another_is_spread_over_gpus(monkeypatch, driver):
    imitate(monkeypatch, free=[8 * GB, 8 * GB])
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda gpu: 15 * GB)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda gpu: 15 * GB)
    pool = Pool(find_device(Settings()), None)
    assert pool.can_fit_beside_others(resolve("Qwen/Qwen3-VL-2B-Instruct"), False)
    assert not pool.can_fit_beside_others(resolve("Qwen/Qwen3-VL-4B-Instruct"), False)


def test_gaps_between_weights_are_no_room_for_another_model(monkeypatch):
    imitate(monkeypatch, free=[8 * GB])
    pool, small = Pool(find_device(Settings()), None), resolve("Qwen/Qwen3-VL-2B-Instruct")
    assert pool.can_fit_beside_others(small, False)
    monkeypatch.setattr(torch.cuda, "memory_stats", lambda gpu: {"inactive_split_bytes.all.current": 4 * GB})
    assert pool.can_fit_beside_others(small, False) is False
    assert pool.can_fit(small, False) is True


def refuse_figures():
    raise RuntimeError("host_statistics64(HOST_VM_INFO64) syscall failed")


@pytest.mark.parametrize("read_memory", [lambda: SimpleNamespace(available=3 * GB), refuse_figures])
@pytest.mark.parametrize("asked", ["mps", "cpu"])
def test_on_a_mac_other_programs_memory_refuses_no_model(monkeypatch, caplog, read_memory, asked):
    imitate(monkeypatch, macos=15)
    for name, value in {"recommended_max": 6 * GB, "driver_allocated": 0, "current_allocated": 0}.items():
        monkeypatch.setattr(torch.mps, f"{name}_memory", lambda value=value: value)
    monkeypatch.setattr(devices, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(devices.os, "sysconf", {"SC_PHYS_PAGES": 24, "SC_PAGE_SIZE": GB}.get)
    monkeypatch.setattr(devices.psutil, "virtual_memory", read_memory)
    pool = Pool(find_device(Settings(device=asked)), None)
    assert pool.can_fit(resolve("Qwen/Qwen3-VL-2B-Instruct"), False)
    assert not pool.can_fit(resolve("Qwen/Qwen3-VL-8B-Instruct"), False)
    pool.device.warn_if_others_must_give_way(5 * GB)
    assert ("close some" in caplog.text) == (read_memory is not refuse_figures)


def test_on_a_mac_bitsandbytes_fetches_no_kernel(monkeypatch):
    """Against its own module, which is only imported there."""
    nf4.import_bitsandbytes()
    monkeypatch.setattr("bitsandbytes._ops.register_kernel", lambda *given: lambda function: function)
    monkeypatch.setattr("platform.mac_ver", lambda: ("26.0", (), "arm64"))
    monkeypatch.setitem(sys.modules, "kernels", SimpleNamespace(get_kernel=lambda *given, **options: "from the hub"))
    monkeypatch.delitem(sys.modules, "bitsandbytes.backends.mps.ops", raising=False)
    operations = import_module("bitsandbytes.backends.mps.ops")
    nf4.import_bitsandbytes.__wrapped__()
    assert operations._get_kernel() is None
