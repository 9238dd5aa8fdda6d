import json

import pytest
import torch

from tests.support import SMOLVLM, SMOLVLM2, SMOLVLM_500M
from vlmdemo.core.settings import Settings
from vlmdemo.engine.checkpoints import hub, resolve
from vlmdemo.engine.offers import describe_model
from vlmdemo.families.catalog import RELEASES, choose_model_for_device, choose_rivals, find_release


@pytest.mark.parametrize("release", [each for each in RELEASES if "Thinking" not in each.id], ids=lambda each: each.id)
def test_parameter_counts_follow_from_the_shapes(release, tmp_path):
    synthetic = release.family.synthetic(release.geometry, release.tower, release.decoder)
    (tmp_path / "config.json").write_text(json.dumps(synthetic.build_settings()["config.json"]))
    with torch.device("meta"):
        model = release.family.network.from_config(tmp_path)
    assert sum(weight.numel() for weight in model.parameters()) == pytest.approx(release.parameters, rel=5e-4)
    modules = model.get_submodule(release.family.network.language_model_path).modules()
    linear = sum(module.weight.numel() for module in modules if isinstance(module, torch.nn.Linear))
    assert linear == release.decoder.linear_parameters


@pytest.mark.weights
@pytest.mark.parametrize("model", [SMOLVLM, SMOLVLM_500M, SMOLVLM2])
def test_rows_agree_with_the_real_files(model):
    checkpoint, release = resolve(model), find_release(model)
    assert checkpoint.is_downloaded
    assert checkpoint.geometry == release.geometry
    assert hub.read_download_bytes(hub.Repo(model)) == pytest.approx(release.download_bytes, rel=0.02)


def test_the_defaults_are_those_that_the_manual_names():
    assert choose_model_for_device("cpu", 10**12) == SMOLVLM
    assert choose_model_for_device("cuda", 24 * 10**9) == "Qwen/Qwen3-VL-4B-Instruct"
    assert choose_model_for_device("cuda", 8 * 10**9) == "Qwen/Qwen3-VL-2B-Instruct"
    assert choose_model_for_device("mps", 11 * 10**9) == "Qwen/Qwen3-VL-2B-Instruct"


@pytest.mark.parametrize("device_kind", ["cuda", "mps"])
def test_a_gpu_gets_a_larger_default_just_when_that_leaves_half_its_memory_free(device_kind):
    smallest = find_release(choose_model_for_device(device_kind, 0))
    largest = find_release(choose_model_for_device(device_kind, 10**12))
    assert smallest.parameters < largest.parameters
    weights_bytes = largest.parameters * torch.bfloat16.itemsize
    assert choose_model_for_device(device_kind, 2 * weights_bytes) == largest.id
    assert choose_model_for_device(device_kind, 2 * weights_bytes - 1) == smallest.id


def test_a_cpu_gets_the_smallest_release_however_much_memory_it_has():
    default = find_release(choose_model_for_device("cpu", 10**12))
    assert default.parameters == min(release.parameters for release in RELEASES)


@pytest.mark.parametrize(("device_kind", "memory_bytes"), [("cpu", 0), ("cuda", 0), ("cuda", 10**12)])
def test_a_default_and_its_rivals_are_distinct_releases_that_anyone_may_use(device_kind, memory_bytes):
    default = choose_model_for_device(device_kind, memory_bytes)
    releases = [find_release(model) for model in (default, *choose_rivals(default))]
    assert len({release.id for release in releases}) == len(releases) > 1
    assert all(release.commercial for release in releases)
    assert not any(release.thinks for release in releases)


def test_the_selector_warns_of_each_licence_that_forbids_commercial_use(engine):
    offers = [describe_model(resolve(release.id), engine.pool, Settings()) for release in RELEASES]
    assert [each.commercial for each in offers] == ["-NC" not in each.licence for each in offers]
    assert any(not each.commercial for each in offers)
