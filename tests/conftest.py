import atexit
import gc
import os
import select
import shutil
import socket
import tempfile
from functools import cache
from itertools import count
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

from tests import tiny
from tests.fake_hub import FakeHub
from tests.fake_server import FakeServer
from tests.support import SMOLVLM, SMOLVLM2, SMOLVLM_500M, write_clip, write_settings
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings, load_settings
from vlmdemo.engine.checkpoints import resolve, use_entries
from vlmdemo.engine.downloads import download

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith(("VLMDEMO_", "GRADIO_SERVER"))]:
    del os.environ[name]
# Commands read the servers that the data folder remembers, and must not find those of whoever runs the tests.
os.environ["XDG_DATA_HOME"] = tempfile.mkdtemp(prefix="vlmdemo-tests-")
atexit.register(shutil.rmtree, os.environ["XDG_DATA_HOME"], ignore_errors=True)
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers have the cores between them
    os.environ["OMP_NUM_THREADS"] = "1"


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@cache
def missing_weights(*models):
    for model in models or (SMOLVLM, SMOLVLM2, SMOLVLM_500M):
        try:
            list(download(resolve(model)))
        except UserError as error:
            return f"needs the network: {error}"
    return None


def find_chromium():
    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    return next(filter(None, map(shutil.which, names)), None)


def is_slow(item):
    """Besides those marked so: browsers, real weights, vLLM, and the variants beyond one of each family."""
    quick = item.get_closest_marker("quick")
    if not quick and any(map(item.get_closest_marker, ("browser", "weights", "vllm"))):
        return True
    given = item.callspec.params.values() if hasattr(item, "callspec") else ()
    kept = quick.args if quick and quick.args else tiny.FAMILIES
    return any(each in tiny.ALL and each not in kept for each in given if isinstance(each, str))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if is_slow(item):
            item.add_marker("slow")
        # Tests that share a server or a model go to one worker.
        shared = item.path.parent if item.path.parent.name in ("browser", "server", "pretend_gpu") else item.path
        item.add_marker(pytest.mark.xdist_group(shared.stem))


def pytest_collection_finish():
    gc.freeze()  # the engine collects garbage after each load, which would go through all that was imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("vllm") and not os.environ.get("VLLM"):
        pytest.skip("needs the vllm program in VLLM")
    if item.get_closest_marker("browser") and not find_chromium():
        unavailable("needs Chromium on PATH, or its path in CHROMIUM")
    if (weights := item.get_closest_marker("weights")) and (reason := missing_weights(*weights.args)):
        unavailable(reason)
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def _counted_seeds(monkeypatch):
    """Under a seed that is truly random, a tiny model now and then draws its stop token early."""
    seeds = count(1)
    monkeypatch.setattr("vlmdemo.engine.defaults.secrets", SimpleNamespace(randbelow=lambda _: next(seeds)))


@pytest.fixture(autouse=True)
def _no_entries_left():
    yield
    use_entries(())


@pytest.fixture
def listing(tmp_path):
    """Writes a settings file with these models, and puts it in force."""

    def listing(*models, **others):
        settings = load_settings(write_settings(tmp_path / "listed.toml", *models, **others), device="cpu")
        use_entries(settings.entries)
        return settings

    return listing


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Name to the folder of a tiny checkpoint, built on first use."""
    root = tmp_path_factory.mktemp("tiny")
    return cache(lambda name: str(tiny.build(name, root / name)))


@pytest.fixture(scope="session")
def settings_only(tmp_path_factory):
    """Name to a folder with only the settings files of a model in `processors.py`, written on first use."""
    from tests.processors import write_settings_files

    root = tmp_path_factory.mktemp("processors")
    return cache(lambda name: write_settings_files(name, root / name))


@pytest.fixture(scope="session")
def engine():
    from vlmdemo.engine.engine import Engine

    return Engine(Settings(device="cpu", stop_on_repeat=False))  # random weights loop at once


@pytest.fixture(scope="session")
def clip_path(tmp_path_factory):
    """2.5 s at 10 fps, which gives Qwen3-VL an odd number of frames."""
    return write_clip(tmp_path_factory.mktemp("media") / "clip.mp4", 25)


@pytest.fixture
def steady_threads(monkeypatch):
    """Rounding differs with the number of threads, which otherwise follows the machine's load."""
    monkeypatch.setattr("vlmdemo.engine.local.cores.ThreadTuner.adjust", lambda self: None)


@pytest.fixture
def logits(monkeypatch, steady_threads):
    """Collects the logits of every token that the engine chooses; calling it takes them."""
    import torch

    from vlmdemo.engine.local.sampling import Sampler

    seen, choose = [], Sampler.__call__

    def recording(self, values):
        seen.append(values.float().cpu().clone())
        return choose(self, values)

    def take():
        taken = torch.stack(seen)
        seen.clear()
        return taken

    monkeypatch.setattr(Sampler, "__call__", recording)
    return take


@pytest.fixture
def encoder_runs(monkeypatch):
    """Gains an item for each crop or group of frames that goes to a vision tower, be it known already or not."""
    from vlmdemo.engine.local.encoding import VisionTower

    runs, encode = [], VisionTower.__call__
    monkeypatch.setattr(VisionTower, "__call__", lambda self, batch: (runs.extend(batch), encode(self, batch))[1])
    return runs


@pytest.fixture
def whole_weights(monkeypatch):
    """An engine on a processor with no kernel for 16-bit weights, so that they stay in torch's own layers."""
    from vlmdemo.engine.engine import Engine

    monkeypatch.setattr("vlmdemo.engine.local.linear.half.is_available", lambda: False)
    return Engine(Settings(device="cpu", stop_on_repeat=False))


@pytest.fixture
def lockstep(monkeypatch):
    """A job takes a step only while its reader waits for an event."""
    monkeypatch.setattr("vlmdemo.engine.local.task.PAUSE_AFTER_S", 0)
    monkeypatch.setattr("vlmdemo.engine.local.loop.GATHER_TOKENS_S", 0)


@pytest.fixture
def unused_proxy():
    """The port of a proxy on loopback, to which nothing may connect."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]
        assert not select.select([listener], [], [], 0)[0], "something was sent to the proxy"


@pytest.fixture
def fake_server(monkeypatch):
    from vlmdemo.engine.checkpoints import outages

    # An earlier test's server may have had this port.
    monkeypatch.setattr(outages, "_seen_urls", set())
    monkeypatch.setattr(outages, "_outages", {})
    server = FakeServer()
    yield server
    server.close()


@pytest.fixture
def fake_hub(monkeypatch, tmp_path):
    """A hub on loopback and an empty cache, for this process and its children."""
    from huggingface_hub import constants, hf_api

    server = FakeHub()
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(hf_api.api, "endpoint", server.url)
    yield server
    server.close()
