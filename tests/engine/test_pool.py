import gc
import shutil
import weakref
from pathlib import Path

import psutil
import pytest
from safetensors.torch import load_file, save_file

from tests.support import CAT, SMOLVLM, SMOLVLM_500M, ask, token_ids, user
from vlmdemo.core.settings import Settings
from vlmdemo.engine.engine import Engine


def names(engine):
    return [Path(model.checkpoint.id).name for model in engine.pool.models]


def test_models_stay_while_they_fit_and_the_least_recently_used_leaves(tiny_model, tmp_path):
    for name in "abc":
        shutil.copytree(tiny_model("isaac"), tmp_path / name)
    size = ask(Engine(Settings(device="cpu")), tmp_path / "a", user("Hi")).started.weights_bytes
    engine = Engine(Settings(device="cpu", memory_gb=3 * size / 1e9))  # two, and room to work
    for name in "aba":
        ask(engine, tmp_path / name, user("What?", CAT))
    assert names(engine) == ["b", "a"]
    leaving, staying = (weakref.ref(model.network.model) for model in engine.pool.models)
    ask(engine, tmp_path / "c", user("Hi"))
    assert names(engine) == ["a", "c"]
    assert leaving() is None
    assert staying() is engine.pool.models[0].network.model


def test_a_fine_tune_saved_again_to_its_folder_is_loaded_again(tiny_model, tmp_path):
    engine, folder = Engine(Settings(device="cpu")), shutil.copytree(tiny_model("qwen3_vl"), tmp_path / "tuned")
    before = ask(engine, folder, user("Hi"))
    path = folder / "model.safetensors"
    weights = {name: tensor.flip(0) for name, tensor in load_file(path).items()}
    path.unlink()
    save_file(weights, path, {"format": "pt"})
    after, fresh = (ask(each, folder, user("Hi")) for each in (engine, Engine(Settings(device="cpu"))))
    assert token_ids(after) == token_ids(fresh) != token_ids(before)
    assert after.started.revision == fresh.started.revision
    assert len(engine.pool.models) == 1


def test_each_precision_is_a_model_of_its_own(tiny_model):
    engine = Engine(Settings(device="cpu"))
    for four_bit in (False, True, False):
        ask(engine, tiny_model("isaac"), user("Hi"), four_bit=four_bit)
    assert [model.precision.startswith("4bit") for model in engine.pool.models] == [True, False]


@pytest.mark.weights
def test_memory_is_really_returned(whole_weights):
    engine, process = Engine(Settings(device="cpu", memory_gb=3.5)), psutil.Process()
    large = ask(engine, SMOLVLM_500M, user("Hi"), max_new_tokens=1).started.weights_bytes
    gc.collect()
    before = process.memory_info().rss
    small = ask(engine, SMOLVLM, user("Hi"), max_new_tokens=1).started.weights_bytes
    assert names(engine) == ["SmolVLM-256M-Instruct"]
    assert before - process.memory_info().rss > 0.85 * (large - small)
