"""The command that serves a model with vLLM. tests/engine/real_vllm/ runs it."""

import json
import re
import shlex

import pytest

from tests.support import ROOT
from vlmdemo.families.catalog import FAMILIES, ONE_OF_EACH_FAMILY, find_release
from vlmdemo.families.serving import build_serve_command


def read_serve_commands(page):
    text = page.read_text(encoding="utf-8").replace("\\\n", "")
    return [shlex.split(line) for line in re.findall(r"(?m)^vllm serve .*", text)]


def get_value(command, flag):
    return command[command.index(flag) + 1]


def build(model_id, **options):
    return build_serve_command(model_id, find_release(model_id).family, 8192, **options)


def test_the_manual_gives_the_command_for_each_family():
    families = set()
    for command in read_serve_commands(ROOT / "docs" / "vllm.md"):
        release = find_release(command[2])
        context = int(get_value(command, "--max-model-len"))
        assert context <= release.geometry.context
        assert command == build_serve_command(release.id, release.family, context, thinks=release.thinks)
        families.add(release.family)
    assert families == set(FAMILIES)


@pytest.mark.parametrize("model_id", ONE_OF_EACH_FAMILY)
def test_fields_may_not_have_endless_whitespace(model_id):
    assert json.loads(get_value(build(model_id), "--structured-outputs-config"))["disable_any_whitespace"] is True


def test_isaac_gets_three_axes_that_are_not_interleaved():
    overrides = json.loads(get_value(build("PerceptronAI/Isaac-0.2-1B"), "--hf-overrides"))
    assert overrides["text_config"]["rope_parameters"] == {"mrope_section": [32, 16, 16], "mrope_interleaved": False}


def test_only_a_model_that_prunes_gets_a_rate():
    assert get_value(build("Qwen/Qwen3-VL-2B-Instruct", pruning=0.5), "--video-pruning-rate") == "0.5"
    assert "--video-pruning-rate" not in build("allenai/Molmo2-4B", pruning=0.5)


def test_a_revision_is_passed_on():
    assert get_value(build("allenai/Molmo2-4B", revision="abc"), "--revision") == "abc"
