"""Stopping a download, sharing it, and its progress."""

import io
import shutil
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from huggingface_hub import constants

from tests.support import SMOLVLM
from vlmdemo.engine.checkpoints import hub, resolve, transfer
from vlmdemo.engine.downloads import download

MODEL = "someone/tuned"


@pytest.fixture
def stalled(fake_hub, tiny_model, tmp_path):
    """Starts a download whose weights stop coming, so that no progress callback could end it."""
    fake_hub.folders[MODEL], fake_hub.stalls = shutil.copytree(tiny_model("isaac"), tmp_path / "model"), True

    def start():
        steps = download(resolve(MODEL))
        next(step for step in steps if step.fraction is not None and "model.safetensors" in fake_hub.fetched)
        return steps

    return start


def downloading():
    return [child for child in psutil.Process().children() if transfer.__name__ in child.cmdline()]


def partial_files():
    return list(Path(constants.HF_HUB_CACHE).rglob("*.incomplete"))


def test_stop_ends_the_transfer_itself_and_it_can_be_asked_for_again(stalled, fake_hub):
    stalled().close()
    assert downloading() == []
    assert partial_files() == []
    assert fake_hub.hung_up.wait(60) is True
    fake_hub.stalls = False
    fractions = [step.fraction or 0 for step in download(resolve(MODEL))]
    assert resolve(MODEL).is_downloaded is True
    assert fractions == sorted(fractions)


@pytest.mark.slow
def test_one_visitors_stop_leaves_anothers_download(stalled, fake_hub):
    first, second = stalled(), stalled()
    first.close()
    assert len(downloading()) == 1
    assert fake_hub.fetched.count("model.safetensors") == 1
    second.close()
    assert downloading() == []


def test_progress_only_moves_forward_when_two_counts_alternate(fake_hub, monkeypatch):
    """Xet reports the bytes received and the bytes written, which lag behind."""
    process = SimpleNamespace(stdin=io.StringIO(), stdout=["10", "60", "20", "70", "30"], wait=lambda: 0)
    monkeypatch.setattr(transfer.subprocess, "Popen", lambda *given, **options: process)
    running = transfer.Transfer(hub.Repo(MODEL), {"model.safetensors": 100})
    assert running.wait(60) is True
    assert running.done_bytes == 70


@pytest.mark.weights
@pytest.mark.slow
def test_a_real_download_stops(monkeypatch, tmp_path):
    if constants.HF_HUB_OFFLINE:
        pytest.skip("needs the network")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    steps = download(resolve(SMOLVLM))
    next(step for step in steps if (step.fraction or 0) > 0.02)
    steps.close()
    assert downloading() == []
    assert partial_files() == []
    assert resolve(SMOLVLM).is_downloaded is False
