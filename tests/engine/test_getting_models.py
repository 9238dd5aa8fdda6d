"""Hub ids and folders, and every way in which a model cannot be had."""

import json
import shutil
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.support import CAT, SMOLVLM, ask, request, token_ids, user
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.engine.answer import Progress
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.downloads import download
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.offers import describe_model
from vlmdemo.families.catalog import RELEASES

pytestmark = pytest.mark.quick("qwen3_vl")


@pytest.fixture
def copy(tiny_model, tmp_path):
    return lambda name="qwen3_vl": shutil.copytree(tiny_model(name), tmp_path / name)


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_any_hub_id_of_a_family_downloads_with_progress_and_runs(engine, fake_hub, copy, name):
    folder = fake_hub.folders["someone/tuned"] = copy(name)
    (folder / "modeling_remote.py").write_text("raise SystemExit")
    before = describe_model(resolve("someone/tuned"), engine.pool, Settings())
    assert not before.downloaded
    assert before.download_bytes > (folder / "model.safetensors").stat().st_size
    assert "model.safetensors" not in fake_hub.fetched

    fake_hub.weights_delay_s = 0.6
    progress = [event for event in engine.answer(request("someone/tuned", user("Hi"))) if isinstance(event, Progress)]
    assert any(event.message.startswith("Downloading tuned: ") and event.fraction is not None for event in progress)
    assert any(event.message == "Loading tuned" for event in progress)
    assert resolve("someone/tuned").is_downloaded
    assert "modeling_remote.py" not in fake_hub.fetched

    fake_hub.folders.clear()  # from now on the cache is enough
    turn = user("What?", CAT)
    assert token_ids(ask(engine, "someone/tuned", turn)) == token_ids(ask(engine, folder, turn))


def test_every_catalog_model_resolves_with_nothing_downloaded(fake_hub):
    for release in RELEASES:
        checkpoint = resolve(release.id.lower())
        assert checkpoint.id == release.id
        assert checkpoint.geometry == release.geometry
        assert checkpoint.is_downloaded is False


def test_a_checkpoints_own_settings_win_once_it_is_here(engine, fake_hub, copy):
    model = "allenai/Molmo2-4B"
    fake_hub.folders[model] = folder = copy("molmo2")
    tiny.edit_json(folder / "preprocessor_config.json", max_crops=2)
    assert resolve(model).geometry.max_crops == 8
    list(download(resolve(model)))
    assert resolve(model).geometry.max_crops == 2


def test_another_model_type_is_refused_by_name(fake_hub, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"}))
    fake_hub.folders["someone/other"] = tmp_path
    for model in (str(tmp_path), "someone/other"):
        with pytest.raises(UserError, match=r"model type 'llama'.*not know as a vision-language model"):
            resolve(model)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("someone/absent", "not on the hub.*Check the spelling"),
        ("./no/such/folder", "neither a folder"),
        ("two words", "neither a folder"),
        ("a--b/c", "neither a folder"),
        ("x" * 5000, "neither a folder"),
        (" ", "No model was named"),
    ],
    ids=lambda value: value[:16],
)
def test_a_wrong_id(fake_hub, model, message):
    with pytest.raises(UserError, match=message):
        resolve(model)


def test_gated(engine, fake_hub, copy):
    fake_hub.folders[SMOLVLM] = copy("smolvlm2")
    fake_hub.gated.add(SMOLVLM)
    with pytest.raises(UserError, match=r"gated.*Accept its terms.*HF_TOKEN"):
        ask(engine, SMOLVLM, user("Hi"))


@pytest.mark.slow
def test_offline(engine, fake_hub, monkeypatch):
    fake_hub.close()
    with pytest.raises(UserError, match=r"could not be downloaded.*offline.*already downloaded"):
        ask(engine, SMOLVLM, user("Hi"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match=r"downloads are off\. Unset HF_HUB_OFFLINE"):
        ask(engine, SMOLVLM, user("Hi"))


def test_no_disk(engine, fake_hub, copy, monkeypatch):
    fake_hub.folders["someone/tuned"] = copy()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=50_000))
    with pytest.raises(UserError, match=r"needs 652 kB of disk and has 50 kB.*HF_HOME"):
        ask(engine, "someone/tuned", user("Hi"))
    assert "model.safetensors" not in fake_hub.fetched


def test_no_memory_is_said_before_downloading(fake_hub):
    engine = Engine(Settings(device="cpu", memory_gb=6))
    with pytest.raises(UserError, match=r"needs about 9\.9 GB.*Switch on 4-bit"):
        ask(engine, "Qwen/Qwen3-VL-2B-Instruct", user("Hi"))
    with pytest.raises(UserError, match="Choose a smaller model"):
        ask(engine, "Qwen/Qwen3-VL-32B-Instruct", user("Hi"), four_bit=True)


def test_a_download_that_broke_off_is_taken_up_again(engine, fake_hub, copy):
    fake_hub.folders["someone/tuned"] = copy()
    fake_hub.broken.add("someone/tuned")
    with pytest.raises(UserError, match="HTTP 410"):
        ask(engine, "someone/tuned", user("Hi"))
    assert not resolve("someone/tuned").is_downloaded
    fake_hub.broken.clear()
    assert len(ask(engine, "someone/tuned", user("Hi")).tokens) == 8


def drop_a_tensor(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    del tensors["model.language_model.norm.weight"]
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (drop_a_tensor, r"missing tensors: model\.language_model\.norm\.weight"),
        (lambda folder: (folder / "model.safetensors").unlink(), r"lacks its weights \(model\.safetensors\)"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "cannot be loaded.*download it again"),
        (lambda folder: (folder / "config.json").write_text("{"), r"config\.json cannot be read"),
        (lambda folder: (folder / "config.json").unlink(), r"no config\.json"),
        (lambda folder: (folder / "chat_template.jinja").unlink(), "no chat template"),
        (lambda folder: tiny.edit_json(folder / "preprocessor_config.json", patch_size="x"), "processor settings"),
    ],
)
def test_a_damaged_folder(engine, copy, tiny_model, damage, message):
    damage(folder := copy())
    with pytest.raises(UserError, match=message):
        ask(engine, folder, user("Hi"))
    assert len(ask(engine, tiny_model("isaac"), user("Hi")).tokens) == 8
