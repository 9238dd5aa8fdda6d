import subprocess
import sys
import tomllib
from pathlib import Path
from unittest.mock import create_autospec

import httpx
import pytest
import torch
from gradio_client import Client, handle_file
from huggingface_hub import HfApi, SpaceCard, SpaceHardware

from scripts import deploy
from tests.serving import serving
from tests.support import CAT, ROOT, SMOLVLM, write_settings
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import load_settings
from vlmdemo.engine.checkpoints import resolve, use_entries
from vlmdemo.engine.local.devices import Device
from vlmdemo.engine.local.sizes import add_working_room, estimate_weights_bytes
from vlmdemo.families.catalog import find_release


def test_requirements_are_the_projects_less_what_a_space_pins():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    listed = [line for line in (ROOT / "requirements.txt").read_text().splitlines() if not line.startswith("#")]
    assert listed == [each for each in declared if not each.startswith(("gradio", "huggingface_hub"))]


@pytest.mark.parametrize("hardware", ["cpu-basic", "zero-a10g"])
def test_the_staged_readme_tells_the_platform_what_it_needs(tmp_path, hardware):
    assert deploy.main(["--hardware", hardware, "--dry-run", str(tmp_path)]) == 0
    card = SpaceCard.load(tmp_path / "README.md").data.to_dict()
    assert card.items() >= {"sdk": "gradio", "python_version": "3.12", "app_file": "app.py"}.items()
    assert len(card["short_description"]) <= 60
    assert card["models"] == sorted(load_settings(tmp_path / "vlmdemo.toml").listed)
    assert all(find_release(model).commercial for model in card["models"])


@pytest.mark.parametrize("file", sorted((ROOT / "deploy").glob("*.toml")), ids=lambda file: file.name)
def test_a_spaces_settings_make_it_public(file):
    assert load_settings(file).public


@pytest.mark.parametrize("setting", [{}, {"public": True}])
def test_the_owners_file_says_itself_whether_anyone_may_spend_its_key(tmp_path, capsys, setting):
    paid = {"id": "paid", "url": "https://hosted.invalid/v1", "key_env": "PAID_KEY"}
    deploy.stage(tmp_path / "space", write_settings(tmp_path / "own.toml", paid, **setting))
    assert load_settings(tmp_path / "space" / "vlmdemo.toml").public == bool(setting)
    assert ("public = true" in capsys.readouterr().err) == (not setting)


@pytest.mark.weights
def test_the_staged_files_start_and_answer(tmp_path):
    folder = tmp_path / "space"
    subprocess.run([sys.executable, ROOT / "scripts" / "deploy.py", "--dry-run", folder], check=True)
    with serving(tmp_path / "log", program=("app.py",), cwd=folder) as address:
        client = Client(address, verbose=False, analytics_enabled=False)
        answer = client.predict(
            "What animal is this?", [handle_file(CAT)], budget="64", max_new_tokens=12, api_name="/chat"
        )
        client.close()
        assert httpx.get(f"{address}/gradio_api/file={folder}/assets/examples/{CAT.name}").content == CAT.read_bytes()
    assert answer["model"] == SMOLVLM
    assert "cat" in answer["text"].lower()


@pytest.fixture
def api():
    api = create_autospec(HfApi, instance=True)
    api.upload_folder.side_effect = lambda folder_path, **_: uploaded.update(
        {path.name: path.is_file() and path.read_text() for path in Path(folder_path).iterdir()}
    )
    uploaded = api.uploaded = {}
    return api


def test_a_new_space_is_created_and_gets_only_the_apps_files(api):
    api.repo_exists.return_value = False
    deploy.deploy(api, "owner/name", "zero-a10g", None)
    api.create_repo.assert_called_once_with(
        "owner/name", repo_type="space", space_sdk="gradio", space_hardware="zero-a10g"
    )
    assert api.uploaded.keys() == {*deploy.FILES, *deploy.FOLDERS, "README.md", "vlmdemo.toml"}
    assert "Qwen3-VL" in api.uploaded["vlmdemo.toml"]


def test_an_existing_space_keeps_its_hardware_and_gets_models_to_suit(api):
    api.get_space_runtime.return_value.requested_hardware = "l4x1"
    deploy.deploy(api, "owner/name", None, None)
    assert api.create_repo.called is False
    assert api.request_space_hardware.called is False
    assert "Qwen3-VL" in api.uploaded["vlmdemo.toml"]


@pytest.mark.parametrize(
    ("models", "others", "message"),
    [
        ([{"id": SMOLVLM}], {"login": "a:b"}, "holds passwords"),
        ([], {}, "no models"),
        ([{"id": ROOT}], {}, "a folder here"),
    ],
)
def test_settings_that_cannot_work_there_change_nothing(api, tmp_path, models, others, message):
    api.repo_exists.return_value = False
    with pytest.raises(UserError, match=message):
        deploy.deploy(api, "owner/name", None, write_settings(tmp_path / "settings.toml", *models, **others))
    assert api.create_repo.called is False
    assert api.upload_folder.called is False


# By the start of the hardware's name: the memory of one card, and whether it has bfloat16.
CARDS = {"t4": (16, False), "l4x": (24, True), "a10g": (24, True), "l40s": (48, True), "a100": (80, True)}


@pytest.mark.parametrize("hardware", [each.value for each in SpaceHardware])
def test_each_kind_of_hardware_gets_models_that_fit_it_and_a_pair_that_fits_together(hardware):
    settings = load_settings(deploy.settings_for(hardware))
    use_entries(settings.entries)
    if hardware.startswith("cpu"):
        gigabytes, device = 16, Device("cpu", four_bit_method="int4")
    else:
        gigabytes, ampere = next((card for name, card in CARDS.items() if hardware.startswith(name)), (48, True))
        device = Device("cuda", preferred_dtype=torch.bfloat16 if ampere else torch.float16)
    needs = [add_working_room(estimate_weights_bytes(resolve(model), device, False)) / 1e9 for model in settings.listed]
    together = needs if hardware.startswith("zero") else needs[:2]
    assert max(*needs, sum(together)) < 0.9 * gigabytes
    assert hardware.startswith(("cpu", "zero", "t4")) or deploy.settings_for(hardware).name != "gpu-16gb.toml"
