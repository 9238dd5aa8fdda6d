"""A blind round takes the names of its models and their makers out of the answers."""

import re

import pytest

from tests.scripted_engine import MOLMO
from vlmdemo.chat.exchange import Exchange
from vlmdemo.core.options import Options
from vlmdemo.evals.masking import make_names_pattern, mask_names
from vlmdemo.families.request import Request, Turn


def rivals(*models):
    question = Turn.from_user("Who are you?")
    return [Exchange(question, request=Request(model, (question,), Options())) for model in models]


@pytest.mark.parametrize(
    ("model", "said", "shown"),
    [
        ("google/gemma-3-4b-it", "I am Gemma, made by Google.", "I am [name], made by [name]."),
        ("google/gemma-3-4b-it", "Gemma 3n, from Google DeepMind", "[name], from [name]"),
        ("gemma3:4b at 127.0.0.1:11434", "I am Gemma, made by Google.", "I am [name], made by [name]."),
        ("gpt-4o-mini", "ChatGPT, a GPT-4o model by OpenAI", "[name], a [name] model by [name]"),
        ("claude-sonnet-4", "I'm Claude, by Anthropic.", "I'm [name], by [name]."),
        ("Qwen/Qwen2.5-VL-7B-Instruct", "Qwen2.5-VL by Alibaba Cloud", "[name] by [name]"),
        ("zenith-labs/Falcata2-9B-chat", "Falcata, from Zenith Labs", "[name], from [name]"),
        ("zenith-labs/Falcata2-9B-chat", "A chat about 9B labs.", "A chat about 9B labs."),
        ("google/gemma-3-4b-it", "It is a Meta headset.", "It is a Meta headset."),
        ("meta-llama/Llama-3.2-11B-Vision", "A vision of metal.", "A vision of metal."),
        ("google/gemma-3-4b-it", "Google 2019 sales", "[name] 2019 sales"),
    ],
)
def test_a_model_outside_the_families_is_masked_with_its_maker(model, said, shown):
    assert mask_names(said, rivals(model, MOLMO)) == shown


def test_a_listed_model_is_masked_by_what_its_name_stands_for(listing):
    listing({"name": "house", "id": "acme/tuned", "url": "http://127.0.0.1:9/v1", "served_as": "gemma-3-27b-it"})
    assert mask_names("I am Gemma, made by Google.", rivals("house", MOLMO)) == "I am [name], made by [name]."


def test_a_round_with_no_names_leaves_the_text_alone():
    assert mask_names("1 + 2", [Exchange(Turn.from_user("Who?"))]) == "1 + 2"


@pytest.mark.parametrize("name", ["a", "small", "old-one", "model"])
def test_a_name_from_the_settings_is_not_masked_as_a_word(listing, name):
    listing({"name": name, "id": "acme/Falcata", "url": "http://127.0.0.1:9/v1", "served_as": "model"})
    said = "Falcata sees a small, old model."
    assert mask_names(said, rivals(name, MOLMO)) == "[name] sees a small, old model."
    assert re.sub(make_names_pattern([name]), "[name]", said, flags=re.I) == "[name] sees a small, old model."


def test_a_name_from_the_settings_still_tells_the_maker(listing):
    listing({"name": "our-gemma", "id": "acme/tuned", "url": "http://127.0.0.1:9/v1"})
    assert mask_names("I am Gemma, made by Google.", rivals("our-gemma", MOLMO)) == "I am [name], made by [name]."


def test_a_pattern_without_names_matches_nothing():
    assert re.search(make_names_pattern(["a"]), "a cat") is None
