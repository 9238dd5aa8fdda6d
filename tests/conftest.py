import os
import shutil
from functools import cache

import pytest
from hypothesis import HealthCheck, settings

from tests import tiny
from tests.fake_hub import FakeHub
from tests.fake_server import FakeServer
from tests.support import SMOLVLM, SMOLVLM2, SMOLVLM_500M, write_clip, write_settings
from vlmdemo.checkpoints import hub, resolve, use_entries
from vlmdemo.errors import UserError
from vlmdemo.settings import Settings, load_settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith(("VLMDEMO_", "GRADIO_SERVER"))]:
    del os.environ[name]


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@cache
def missing_weights():
    for model in (SMOLVLM, SMOLVLM2, SMOLVLM_500M):
        try:
            checkpoint = resolve(model)
            if not checkpoint.downloaded:
                hub.download(checkpoint.repo, checkpoint.folder, lambda done, due: None)
        except UserError as error:
            return f"needs the network: {error}"
    return None


def find_chromium():
    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    return next(filter(None, map(shutil.which, names)), None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("browser") and not find_chromium():
        unavailable("needs Chromium on PATH, or its path in CHROMIUM")
    if item.get_closest_marker("weights") and (reason := missing_weights()):
        unavailable(reason)
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")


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
def engine():
    from vlmdemo.engine.engine import Engine

    return Engine(Settings(device="cpu"))


@pytest.fixture(scope="session")
def clip_path(tmp_path_factory):
    """2.5 s at 10 fps, which gives Qwen3-VL an odd number of frames."""
    return write_clip(tmp_path_factory.mktemp("media") / "clip.mp4", 25)


@pytest.fixture
def logits(monkeypatch):
    """Collects the logits of every token that the engine chooses; calling it takes them."""
    import torch

    from vlmdemo.engine.sampling import Sampler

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
    """Gains an item for each run of a vision tower."""
    from vlmdemo.families.network import Network

    runs, encode = [], Network.encode

    def counting(self, visual):
        for step in encode(self, visual):
            runs.append(visual)
            yield step

    monkeypatch.setattr(Network, "encode", counting)
    return runs


@pytest.fixture
def fake_server():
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
