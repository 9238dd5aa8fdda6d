"""What every family must do, through the engine that users run."""

import pickle

import pytest
import torch
from bitsandbytes.nn import Linear4bit
from PIL import Image

from tests import reference, tiny
from tests.support import CAT, COFFEE, DATA, ask, assistant, request, token_ids, user
from vlmdemo.core.settings import Settings
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.engine import Engine
from vlmdemo.families.plan import plan
from vlmdemo.families.request import Turn
from vlmdemo.media import open_media

CONVERSATIONS = {
    "text": lambda clip: [user("Say hello.")],
    "one image": lambda clip: [user("What is this?", CAT)],
    "image alone": lambda clip: [user("", CAT)],
    "two images": lambda clip: [user("What differs?", CAT, COFFEE)],
    "video": lambda clip: [user("What happens?", clip)],
    "interleaved": lambda clip: [Turn(role="user", parts=("Left", *open_media(CAT), "Right", *open_media(COFFEE)))],
    "turns": lambda clip: [user("What is this?", CAT), assistant("A cat."), user("And this?", COFFEE)],
}
AS_IN_TRANSFORMERS = [(name, case) for name in tiny.NATIVE for case in CONVERSATIONS]
AS_IN_TRANSFORMERS.remove(("idefics3", "video"))  # its processor ignores video
for name in ("molmo2", "molmo2_olmo"):
    AS_IN_TRANSFORMERS.remove((name, "interleaved"))  # its template loses the order, so we add the images' numbers


@pytest.fixture(scope="module")
def nf4():
    return Engine(Settings(device="cpu", four_bit_method="nf4"))


def loaded(engine):
    return engine.pool.models[-1]


@pytest.mark.parametrize(("name", "case"), AS_IN_TRANSFORMERS)
def test_tokens_and_logits_equal_those_of_generate(engine, tiny_model, clip_path, logits, name, case):
    model, turns = tiny_model(name), CONVERSATIONS[case](clip_path)
    answer = ask(engine, model, *turns, budget="released")
    inputs = reference.inputs_of(model, turns)
    expected_ids, expected_logits = reference.generate(model, inputs)
    assert answer.started.prompt_tokens == inputs["input_ids"].shape[1]
    assert token_ids(answer) == expected_ids
    torch.testing.assert_close(logits(), expected_logits, atol=2e-4, rtol=0)


def test_qwen3_vl_mixes_images_and_videos_as_generate_does(engine, tiny_model, clip_path, logits):
    model = tiny_model("qwen3_vl")
    turns = [user("One", clip_path, CAT), assistant("Yes."), user("Two", clip_path)]
    ask(engine, model, *turns, system="Be brief.", budget="released")
    expected = reference.generate(model, reference.inputs_of(model, turns, "Be brief."))[1]
    torch.testing.assert_close(logits(), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", tiny.ALL)
@pytest.mark.parametrize("case", CONVERSATIONS)
def test_answers_with_the_planned_number_of_visual_tokens(engine, tiny_model, clip_path, name, case):
    model, turns = tiny_model(name), CONVERSATIONS[case](clip_path)
    events = list(engine.answer(request(model, *turns, budget=400)))
    assert pickle.loads(pickle.dumps(events)) == events
    answer = ask(engine, model, *turns, budget=400)
    visuals = plan(resolve(model).geometry, [item for turn in turns for item in turn.media], 400)
    assert answer.started.visual_tokens == sum(visual.layout.visual_tokens for visual in visuals)
    assert len(answer.tokens) == 8
    assert answer.finish == "length"


@pytest.mark.parametrize("name", tiny.ALL)
def test_the_image_changes_the_logits(engine, tiny_model, logits, tmp_path, name):
    Image.open(COFFEE).resize(Image.open(CAT).size).save(tmp_path / "other.png")
    for path in (CAT, tmp_path / "other.png"):
        ask(engine, tiny_model(name), user("What?", path), max_new_tokens=1)
    one, other = logits()
    assert (one - other).abs().max() > 0.05


@pytest.mark.parametrize("name", tiny.ALL)
def test_takes_any_mixture_and_says_when_frames_go_in_as_stills(engine, tiny_model, clip_path, name):
    turns = [user("One", CAT, clip_path), assistant("Yes."), user("Two", clip_path)]
    answer = ask(engine, tiny_model(name), *turns, budget=1600)
    assert len(answer.tokens) == 8
    as_stills = [note for note in answer.started.notes if "4 timed stills" in note.text]
    assert len(as_stills) == (0 if name.startswith("qwen") else 2)
    if as_stills:
        assert [answer.started.prompt.count(f"at {time} s") for time in ("0.0", "1.0", "2.0", "2.4")] == [2] * 4


@pytest.mark.parametrize("name", tiny.ALL)
@pytest.mark.parametrize("file", ["one_pixel.png", "thin.png", "one_frame.mp4", "long_screenshot.png"])
def test_takes_extreme_shapes(engine, tiny_model, name, file):
    answer = ask(engine, tiny_model(name), user("What?", DATA / "inputs" / file), max_new_tokens=1)
    assert answer.started.visual_tokens > 0
    assert len(answer.tokens) == 1


@pytest.mark.parametrize("name", tiny.ALL)
def test_system_prompt_and_unanswered_turns_reach_the_model(engine, tiny_model, name):
    turns = [user("First.", CAT), user("Second."), assistant("Reply."), user("Third.")]
    text = ask(engine, tiny_model(name), *turns, system="Be brief.").started.prompt
    places = [text.index(words) for words in ("Be brief.", "First.", "Second.", "Reply.", "Third.")]
    assert places == sorted(places)


@pytest.mark.parametrize("name", tiny.ALL)
def test_special_strings_stay_text(engine, tiny_model, name):
    ask(engine, tiny_model(name), user("Hi"), max_new_tokens=1)
    network = loaded(engine).network
    added = network.prompter.tokenizer.get_added_vocab()
    typed = "".join([*added, *network.prompter.placeholders, "<image><video>"])

    def special_ids(text):
        turns = [user(text, CAT), assistant(text), user(text)]
        ids = network.prompter.build(turns, plan(network.geometry, turns[0].media, 64), text).ids
        return [id for id in ids if id in added.values()]

    assert special_ids(typed) == special_ids("harmless")
    answer = ask(engine, tiny_model(name), user(typed), assistant(typed), user(typed), system=typed, max_new_tokens=1)
    assert answer.started.prompt.count(typed) == 4


@pytest.mark.parametrize("name", tiny.ALL)
def test_nf4_quantizes_the_language_model_and_nothing_else(nf4, whole_weights, tiny_model, clip_path, name):
    full = ask(whole_weights, tiny_model(name), user("What?", CAT))
    small = ask(nf4, tiny_model(name), user("What?", CAT), four_bit=True)
    network = loaded(nf4).network
    quantized = {module for module in network.model.modules() if isinstance(module, Linear4bit)}
    assert quantized == {module for module in network.language_model.modules() if isinstance(module, torch.nn.Linear)}
    assert len(quantized) >= 8
    assert full.started.precision == "float32"
    assert small.started.precision == "4bit-nf4"
    assert small.started.weights_bytes < full.started.weights_bytes
    assert len(small.tokens) == len(ask(nf4, tiny_model(name), user("What?", clip_path), four_bit=True).tokens) == 8


@pytest.mark.parametrize("name", tiny.ALL)
@pytest.mark.parametrize("four_bit", [False, "int4", "nf4"])
def test_foreseen_memory_is_what_the_weights_take(whole_weights, nf4, tiny_model, name, four_bit):
    engine, four_bit = nf4 if four_bit == "nf4" else whole_weights, bool(four_bit)
    answer = ask(engine, tiny_model(name), user("Hi"), four_bit=four_bit, max_new_tokens=1)
    foreseen = engine.pool.estimate_weights_bytes(resolve(tiny_model(name)), four_bit)
    assert foreseen == pytest.approx(answer.started.weights_bytes, rel=0.01)


@pytest.mark.parametrize("name", tiny.FAMILIES)
@pytest.mark.parametrize("switch", [False, True])
@pytest.mark.quick("molmo2")
def test_a_checkpoint_saved_in_4bit_loads_as_it_is(nf4, tiny_model, tmp_path, name, switch):
    expected = ask(nf4, tiny_model(name), user("What?", CAT), four_bit=True)
    folder = tiny.save_quantized(loaded(nf4).network.model, tiny_model(name), tmp_path / "nf4")
    answer = ask(nf4, folder, user("What?", CAT), four_bit=switch)
    assert answer.started.precision == "4bit-nf4"
    assert token_ids(answer) == token_ids(expected)


@pytest.mark.parametrize("name", tiny.NATIVE)
def test_a_fine_tune_saved_by_transformers_5_works(engine, whole_weights, tiny_model, clip_path, tmp_path, name):
    """It nests the processors' settings in one file, and rewrites config.json."""
    expected = ask(whole_weights, tiny_model(name), user("What?", clip_path))
    loaded(whole_weights).network.model.save_pretrained(tmp_path)
    reference.processor_of(tiny_model(name)).save_pretrained(tmp_path)
    assert resolve(str(tmp_path)).geometry == resolve(tiny_model(name)).geometry
    assert token_ids(ask(engine, tmp_path, user("What?", clip_path))) == token_ids(expected)


@pytest.mark.parametrize("name", tiny.ALL)
def test_runs_in_bfloat16(tiny_model, engine, logits, name):
    ask(engine, tiny_model(name), user("What?", CAT), budget=64, max_new_tokens=1)
    half = Engine(Settings(device="cpu", dtype="bfloat16"))
    assert ask(half, tiny_model(name), user("What?", CAT), budget=64).started.precision == "bfloat16"
    full_logits, half_logits = logits()[:2]
    assert torch.cosine_similarity(full_logits, half_logits, dim=0) > 0.98


@pytest.mark.gpu
@pytest.mark.parametrize("name", tiny.ALL)
@pytest.mark.parametrize("four_bit", [False, True])
def test_runs_on_cuda(tiny_model, nf4, clip_path, logits, name, four_bit):
    turn = user("What?", CAT, clip_path)
    ask(nf4, tiny_model(name), turn, budget=400, four_bit=four_bit, max_new_tokens=1)
    answer = ask(Engine(Settings(device="cuda")), tiny_model(name), turn, budget=400, four_bit=four_bit)
    on_cpu, on_gpu = logits()[:2]
    assert len(answer.tokens) == 8
    assert torch.cosine_similarity(on_cpu, on_gpu, dim=0) > 0.9
