import re
import shutil

import pytest

from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.families.catalog import RELEASES
from vlmdemo.ui.model_picker import ModelPicker, describe_strengths
from vlmdemo.ui.parts.selector.selector import build_selector_value
from vlmdemo.ui.visitor import Visitor


def test_on_loopback_a_visitor_may_name_any_model_and_only_they_see_it(engine, tiny_model):
    picker = ModelPicker(Settings(), engine.pool)
    mine, theirs = Visitor(), Visitor()
    assert picker.add_typed_model(mine, tiny_model("isaac")) == tiny_model("isaac")
    assert [
        build_selector_value(picker, each, picker.default_model, False)["table"].count("data-model")
        for each in (mine, theirs)
    ] == [
        len(RELEASES) + 1,
        len(RELEASES),
    ]


def test_elsewhere_visitors_get_the_owners_list(engine, tiny_model):
    picker = ModelPicker(Settings(host="0.0.0.0", models=(tiny_model("isaac"),)), engine.pool)
    visitor = Visitor()
    for model in (tiny_model("molmo2"), RELEASES[0].id):
        with pytest.raises(UserError, match="only the models in the list"):
            picker.add_typed_model(visitor, model)
    view = build_selector_value(picker, visitor, picker.default_model, False)
    assert picker.default_model == tiny_model("isaac")
    assert view["open"] is False
    assert view["table"].count("data-model") == 1
    assert "Good for" in view["table"]
    assert not re.search(r"[Dd]ownload|Memory|\d [kMG]B", view["table"] + view["summary"] + view["memory"])


@pytest.mark.parametrize(
    ("model", "strengths"),
    [
        ("HuggingFaceTB/SmolVLM-256M-Instruct", "photos"),
        ("HuggingFaceTB/SmolVLM2-256M-Video-Instruct", "photos, video"),
        ("ibm-granite/granite-docling-258M", "documents"),
        ("allenai/Molmo2-4B", "photos, pointing, video"),
        ("PerceptronAI/Isaac-0.2-1B", "photos, pointing"),
        ("Qwen/Qwen3-VL-2B-Thinking", "photos, pointing, video, documents, reasoning"),
    ],
)
def test_a_model_is_described_by_what_it_is_good_for(model, strengths):
    assert describe_strengths(model) == strengths


def test_a_folder_without_weights_is_not_called_downloaded(engine, tiny_model, tmp_path):
    shutil.copytree(tiny_model("isaac"), tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    picker = ModelPicker(Settings(models=(str(tmp_path / "bare"),)), engine.pool)
    assert build_selector_value(picker, Visitor(), picker.default_model, False)["summary"].endswith(
        "its weights are not here"
    )


@pytest.mark.parametrize(
    "pasted",
    [
        "https://huggingface.co/{}",
        " huggingface.co/{}/ ",
        "https://hf.co/{}/tree/main",
        "https://huggingface.co/{}?library=x",
    ],
)
def test_a_models_address_on_the_hub_serves_as_its_id(engine, pasted):
    model = RELEASES[0].id
    assert resolve(pasted.format(model)).id == model
    for settings in (Settings(), Settings(host="0.0.0.0", models=(model,))):
        assert ModelPicker(settings, engine.pool).add_typed_model(Visitor(), pasted.format(model)) == model
