"""The tower's steps: identical pixels once, and several runs at a time where the device gains by it."""

import pytest
import torch
from PIL import Image

from tests import tiny
from tests.support import CAT, ask, user, write_clip
from vlmdemo.core.settings import Settings
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.local import encoding
from vlmdemo.engine.local.devices import Device


def tower_batches(model, turn, monkeypatch):
    engine, sizes = Engine(Settings(device="cpu")), []
    ask(engine, model, user("Hi"), max_new_tokens=1)
    network = engine.pool.models[0].network
    monkeypatch.setattr(
        network, "run_tower", lambda runs, tower=network.run_tower: (sizes.append(len(runs)), tower(runs))[1]
    )
    ask(engine, model, turn, budget="released", max_new_tokens=2)
    return sizes


@pytest.mark.parametrize("name", tiny.FAMILIES)
@pytest.mark.parametrize("kind", ["pages", "screen"])
def test_identical_crops_and_frames_are_encoded_once(tiny_model, tmp_path, monkeypatch, logits, name, kind):
    blank = Image.new("RGB", (300, 400), "white")
    blank.save(path := tmp_path / "blank.tiff", save_all=True, append_images=[blank])
    if kind == "screen":
        monkeypatch.setattr("tests.support.numbered_frame", lambda number, size: blank.resize(size))
        path = write_clip(tmp_path / "still.mp4", 40)
    once, got = tower_batches(tiny_model(name), user("What?", path), monkeypatch), logits()
    monkeypatch.setattr(
        encoding.VisionTower, "__call__", lambda self, runs: self.network.run_tower([run for _, run in runs])
    )
    assert len(tower_batches(tiny_model(name), user("What?", path), monkeypatch)) > len(once) == 1
    assert torch.equal(got, logits())


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_batched_runs_give_the_same_logits(tiny_model, clip_path, monkeypatch, logits, name):
    turn = user("What?", CAT if name in ("idefics3", "molmo2") else clip_path)
    single, expected = tower_batches(tiny_model(name), turn, monkeypatch), logits()
    monkeypatch.setattr(Device, "tower_batch_size", 8)
    batched = tower_batches(tiny_model(name), turn, monkeypatch)
    assert sum(batched) == sum(single)
    assert max(batched) > max(single)
    torch.testing.assert_close(logits(), expected, atol=2e-4, rtol=0)
