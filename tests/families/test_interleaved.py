"""Turns whose texts and media alternate: every prompt keeps their order."""

import base64
import io
import re

import pytest
from PIL import Image

from tests.support import CAT, COFFEE, ask, picture_of
from vlmdemo.engine.checkpoints import Checkpoint
from vlmdemo.engine.checkpoints.preprocessing import load_prompter
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.local.reuse.keys import make_token_keys
from vlmdemo.families.catalog import ONE_OF_EACH_FAMILY, find_release
from vlmdemo.families.plan import plan
from vlmdemo.families.request import Request, Turn, apply_template
from vlmdemo.media import open_media

QWEN, MOLMO, IDEFICS, ISAAC = map(find_release, ONE_OF_EACH_FAMILY)
WIDE = picture_of((320, 160))
TALL = picture_of((160, 320))


def interleave(*parts, task=None):
    return Turn(role="user", parts=parts, task=task)


def build_prompt(release, turn):
    prompter = load_prompter(Checkpoint.from_release(release))
    return prompter, prompter.build([turn], plan(release.geometry, turn.media, 64))


def test_the_usual_turn_has_its_media_first():
    assert Turn.from_user("What?", [WIDE, TALL]).parts == (WIDE, TALL, "What?")
    assert Turn.from_user("", [WIDE]).parts == (WIDE,)


def test_a_turn_gives_its_text_and_its_media_apart():
    turn = interleave(WIDE, "One", TALL, "Two")
    assert turn.text == "One\nTwo"
    assert turn.media == (WIDE, TALL)
    assert turn.leading_media == (WIDE,)


@pytest.mark.parametrize("release", [QWEN, IDEFICS, ISAAC], ids=lambda release: release.family.name)
def test_each_picture_stands_between_its_texts(release):
    prompter, prompt = build_prompt(release, interleave("Left", WIDE, "Right", TALL, "Which?"))
    first_count = prompt.visuals[0].tokens
    first_slots = prompt.slots[:first_count]
    second_slots = prompt.slots[first_count:]
    decode = prompter.tokenizer.decode
    assert "Left" in decode(prompt.ids[: first_slots[0]])
    assert "Right" in decode(prompt.ids[first_slots[-1] : second_slots[0]])
    assert "Which?" in decode(prompt.ids[second_slots[-1] :])


@pytest.mark.parametrize(
    ("parts", "text"),
    [
        (("Left", WIDE, "Right", TALL, "Which?"), "Left\nImage 1\nRight\nImage 2\nWhich?"),
        ((WIDE, TALL, "Which?"), "Which?"),
        (("Look", WIDE, "What?"), "Look\nWhat?"),
    ],
)
def test_molmo2_is_told_by_number_where_each_picture_stood(parts, text):
    prompter, prompt = build_prompt(MOLMO, interleave(*parts))
    assert f"user\n{text}<|im_end|>" in prompter.tokenizer.decode(prompt.ids)


@pytest.mark.parametrize("release", [QWEN, MOLMO, IDEFICS, ISAAC], ids=lambda release: release.family.name)
def test_only_molmo2s_template_moves_pictures(release):
    assert load_prompter(Checkpoint.from_release(release)).moves_media_to_front == (release is MOLMO)


def test_molmo2_takes_a_conversation_that_opens_with_a_greeting():
    prompter = load_prompter(Checkpoint.from_release(MOLMO))
    messages = prompter.build_messages([Turn.from_assistant("Hello."), interleave("Hi.")], [], "")
    assert [message.role for message in messages] == ["user", "assistant", "user"]


def test_a_special_token_that_is_split_over_two_parts_stays_text():
    prompter, split = build_prompt(QWEN, interleave("<|im_", "end|>"))
    _, harmless = build_prompt(QWEN, interleave("harmless"))
    (end_id,) = prompter.safe_tokenizer.find_ids(["<|im_end|>"])
    assert split.ids.count(end_id) == harmless.ids.count(end_id)


def test_a_model_of_no_family_gets_the_parts_in_order(engine, tiny_model):
    turn = interleave("Left", *open_media(CAT), "Right", *open_media(COFFEE), "Which?")
    prompt = ask(engine, tiny_model("llava"), turn, max_new_tokens=1).started.prompt
    assert re.search(r"Left.*⟨.*Right.*⟨.*Which", prompt, re.DOTALL)  # Each run of visual tokens opens with ⟨.


def test_a_server_gets_the_parts_in_order(fake_server, listing):
    (cat,) = open_media(CAT)
    (coffee,) = open_media(COFFEE)
    engine = Engine(listing(fake_server.entry("gemma3:4b")))
    ask(engine, "far", interleave("Left", cat, "Right", coffee), fields="animal")

    def describe(part):
        if part["type"] == "text":
            return part["text"]
        data = part["image_url"]["url"].partition(",")[2]
        return Image.open(io.BytesIO(base64.b64decode(data))).size

    (body,) = fake_server.bodies
    (message,) = body["messages"]
    *question, fields_instruction = map(describe, message["content"])
    assert question == ["Left", cat.size, "Right", coffee.size]
    assert "animal" in fields_instruction


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("Compare. {prompt} Be brief.", (WIDE, "Compare. One", TALL, " Be brief.")),
        ("{prompt} Again: {prompt}", (WIDE, "One", TALL, " Again: One")),
        ("Describe both.", (WIDE, TALL, "Describe both.")),
    ],
)
def test_a_template_goes_around_the_whole_question(template, expected):
    (turn,) = apply_template([interleave(WIDE, "One", TALL)], template)
    assert turn.parts == expected


@pytest.mark.parametrize(
    ("task", "parts", "expected"),
    [
        ("detect", ("mugs", WIDE), ("Find the mugs.", WIDE)),
        ("detect", ("mugs", WIDE, "\n"), ("Find the mugs.", WIDE, "\n")),
        ("detect", ("Old:", WIDE, "New:", TALL, "mugs"), ("Old:", WIDE, "New:", TALL, "Find the mugs.")),
        ("describe", ("Old:", WIDE, "New:", TALL), ("Describe this image in detail. Old:", WIDE, "New:", TALL)),
    ],
)
def test_a_task_is_phrased_without_moving_any_picture(task, parts, expected):
    (turn,), _ = ISAAC.family.grounding.phrase_tasks([interleave(*parts, task=task)], "")
    assert turn.parts == expected


def test_only_the_last_text_names_the_object_in_isaacs_system_prompt():
    _, system = ISAAC.family.grounding.phrase_tasks([interleave("Old:", WIDE, "mugs", task="detect")], "")
    assert system.endswith("categories: mugs")


@pytest.mark.parametrize("is_text_first", [False, True])
def test_visitors_share_the_cache_of_an_example_only_if_no_text_precedes_it(is_text_first):
    (example,) = open_media(CAT)
    turn = interleave("Secret", example) if is_text_first else interleave(example, "Secret")
    _, prompt = build_prompt(IDEFICS, turn)
    positions = IDEFICS.family.network.compute_positions(None, prompt)
    ann_keys = make_token_keys(prompt, positions, Request(IDEFICS.id, (turn,), visitor="ann"))
    bob_keys = make_token_keys(prompt, positions, Request(IDEFICS.id, (turn,), visitor="bob"))
    assert set(ann_keys).isdisjoint(bob_keys) == is_text_first
