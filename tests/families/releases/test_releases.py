"""The catalog, our prompts and our stand-ins, against the releases' own configs and chat templates."""

import shutil

import pytest
import torch
from transformers.utils.chat_template_utils import render_jinja_template

from tests import reference
from tests.families.releases import files
from tests.support import CAT, COFFEE, ask, assistant, token_ids, user
from vlmdemo.cli.doctor.tiny import DECODER, TOWER
from vlmdemo.engine.checkpoints import resolve, short_name
from vlmdemo.engine.defaults import is_thinking_model
from vlmdemo.families.catalog import RELEASES
from vlmdemo.families.files import read_json, read_template
from vlmdemo.families.plan import plan
from vlmdemo.families.request import Turn
from vlmdemo.media import open_media

pytestmark = [pytest.mark.releases, pytest.mark.slow]

SYSTEM = "Be brief."


@pytest.fixture(scope="module", params=RELEASES, ids=lambda release: short_name(release.id))
def release(request):
    files.own_files(request.param)
    return request.param


@pytest.fixture(scope="module")
def folder(release, tmp_path_factory):
    yield (built := files.build(release, tmp_path_factory.mktemp("release")))
    shutil.rmtree(built)


def rendered(template, chat):
    return render_jinja_template([chat], chat_template=template, add_generation_prompt=True)[0][0]


def test_the_catalog_has_its_sizes(release):
    if not (config := read_json(files.own_files(release) / "config.json")):
        pytest.skip("needs its config.json")
    with torch.device("meta"):
        model = release.family.network.from_config(files.own_files(release))
    stored = {"bfloat16": 2, "float32": 4}[
        config.get("dtype") or config.get("torch_dtype") or config["text_config"]["dtype"]
    ]
    assert sum(weight.numel() for weight in model.parameters()) == pytest.approx(release.parameters, rel=5e-4)
    assert stored == release.bytes_per_parameter


def test_the_catalog_has_its_geometry_and_knows_whether_it_thinks(release, folder):
    assert resolve(str(folder)).geometry == release.geometry
    assert is_thinking_model(resolve(str(folder))) == release.thinks


@pytest.mark.parametrize("case", ["image", "two images", "video", "follow-up", "system", "interleaved"])
def test_our_prompt_is_the_real_templates(engine, release, folder, clip_path, case):
    if release.family.name == "Isaac":
        pytest.skip("transformers has no processor for it")
    if (case == "video" and not release.geometry.has_video) or (case, release.family.name) == ("system", "Molmo2"):
        pytest.skip("its template has no such thing")
    if (case, release.family.name) == ("interleaved", "Molmo2"):
        pytest.skip("its template loses the order, so we add the images' numbers")
    before = Turn(role="user", parts=("Before:", *open_media(CAT), "After:", *open_media(COFFEE), "What changed?"))
    turns = {
        "interleaved": [before, assistant("All."), Turn(role="user", parts=("And this?", *open_media(CAT)))],
        "two images": [user("What differs?", CAT, COFFEE)],
        "video": [user("What happens?", clip_path)],
        "follow-up": [user("What is this?", CAT), assistant("A cat."), user("Größe? 写真")],
    }.get(case, [user("What is this?", CAT)])
    system = SYSTEM if case == "system" else ""
    answer = ask(engine, folder, *turns, system=system, budget="released", temperature=0, max_new_tokens=3)
    network, inputs = engine.pool.models[-1].network, reference.inputs_of(folder, turns, system)
    visuals = plan(network.geometry, [item for turn in turns for item in turn.media], None)
    assert network.prompter.build(turns, visuals, system).ids == inputs["input_ids"][0].tolist()
    assert answer.started.prompt_tokens == inputs["input_ids"].numel()
    assert answer.started.reasoning_open == release.thinks
    assert token_ids(answer) == reference.generate(folder, inputs, 3)[0]


def test_isaacs_prompt_has_a_turn_for_each_image_and_text(engine, release, folder):
    if release.family.name != "Isaac":
        pytest.skip("the others are held to their processors")
    answer = ask(engine, folder, user("What?", CAT), assistant("A cat."), user("Why?"), system=SYSTEM, budget=100)
    image = f"⟨<|image_pad|> × {answer.started.visual_tokens}⟩"
    said = [("system", SYSTEM), ("user", image), ("user", "What?"), ("assistant", "A cat."), ("user", "Why?")]
    assert answer.started.prompt == rendered(read_template(folder), [{"role": r, "content": c} for r, c in said])


def test_the_stand_ins_template_writes_what_the_real_one_does(release):
    if "granite-docling" in release.id:
        pytest.skip("it has no stand-in of its own, and the other tests here use its real template")
    real = read_template(files.own_files(release)) or pytest.skip("needs its chat template")
    ours = release.family.synthetic(release.geometry, TOWER, DECODER, release.thinks).template
    image, clip = {"type": "image"}, {"type": "video"}
    text = lambda words: {"type": "text", "text": words}  # noqa: E731
    chats = [
        [("user", [text("Hi")])],
        [("user", [image, image, text("What differs?")])],
        [("user", [image, text("One")]), ("assistant", [text("Hm.</think>\n\nYes.")]), ("user", [image, text("Two")])],
        *[[("user", [clip, text("When?")])]] * release.geometry.has_video,
        *[[("system", [text(SYSTEM)]), ("user", [text("Hi")])]] * (release.family.name != "Molmo2"),
    ]
    for chat in chats:
        messages = [{"role": role, "content": parts} for role, parts in chat]
        if release.family.name == "Isaac":  # whose template takes only strings
            messages = [
                {"role": role, "content": part.get("text", "<image>")} for role, parts in chat for part in parts
            ]
        assert rendered(ours, messages) == rendered(real, messages)
