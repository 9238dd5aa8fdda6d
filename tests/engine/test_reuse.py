"""Cached and uncached runs give the same answer, and the reuse really happens."""

import shutil
import weakref
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests import tiny
from tests.support import CAT, COFFEE, assistant, collect, request, token_ids, user
from vlmdemo.core.settings import Settings
from vlmdemo.engine.answer import Token
from vlmdemo.engine.engine import Engine

pytestmark = pytest.mark.quick("qwen3_vl")

BUDGET = 900
HEADER = 11  # the tokens that open an answer; Molmo2 puts a space before those of a past one


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """A visitor's own two, of one size."""
    folder = tmp_path_factory.mktemp("photos")
    for name, source in (("a.png", CAT), ("b.png", COFFEE)):
        Image.open(source).resize((400, 300)).save(folder / name)
    return folder / "a.png", folder / "b.png"


@pytest.fixture(scope="module")
def uncached():
    return Engine(Settings(device="cpu", cache_gb=0))


@pytest.fixture(params=tiny.ALL)
def model(request, tiny_model):
    return tiny_model(request.param)


class Chat:
    def __init__(self, model, uncached, logits, encoder_runs):
        self.engine = Engine(Settings(device="cpu"))
        self.model, self._uncached, self._logits, self._runs = model, uncached, logits, encoder_runs
        self.two_way = "molmo2" in model

    def ask(self, *turns, visitor="", **options):
        """Checks the answer against an uncached one. Sets `reused`, `computed` and `encoded`."""
        asked = replace(request(self.model, *turns, **{"budget": BUDGET} | options), visitor=visitor)
        self._runs.clear()
        answer = collect(self.engine.answer(asked))
        self.encoded, logits = len(self._runs), self._logits()[-len(answer.tokens) :]
        expected = collect(self._uncached.answer(asked))
        assert expected.started.reused_tokens == 0
        assert token_ids(answer) == token_ids(expected)
        torch.testing.assert_close(logits, self._logits(), atol=2e-4, rtol=0)
        self.reused = answer.started.reused_tokens
        self.computed = answer.started.prompt_tokens - self.reused
        return answer


@pytest.fixture
def chat(model, uncached, logits, encoder_runs):
    return Chat(model, uncached, logits, encoder_runs)


@pytest.mark.parametrize("kind", ["image", "video"])
def test_a_follow_up_a_retry_and_an_edit(chat, photos, clip_path, kind):
    file = photos[0] if kind == "image" else clip_path
    first = chat.ask(user("What is this?", file))
    assert chat.reused == 0
    assert chat.encoded > 0
    turns = [user("What is this?", file), assistant(first.text), user("Why?")]
    chat.ask(*turns)
    assert chat.encoded == 0
    assert chat.reused >= first.started.prompt_tokens - HEADER
    chat.ask(*turns)
    assert chat.encoded == 0
    assert chat.computed == 1
    chat.ask(user("What is that?", file))
    assert chat.encoded == 0
    assert chat.computed < 30


def test_the_answers_own_tokens_are_reused_only_where_their_positions_hold(chat, photos):
    """Isaac generates from past the image's last row, but reads the same answer back from its plain counter."""
    tall = photos[0].with_name("tall.png")
    Image.open(CAT).resize((64, 2000)).save(tall)
    first = chat.ask(user("", tall), max_new_tokens=1)
    network = chat.engine.pool.models[0].network
    build, ids = network.prompter.build, token_ids(chat.ask(user("", tall)))

    def continued(*arguments):
        prompt = build(*arguments)
        return replace(prompt, ids=prompt.ids + ids)

    with pytest.MonkeyPatch.context() as patch:  # a tiny model's text would not come back as the same tokens
        patch.setattr(type(network.prompter), "build", lambda self, *arguments: continued(*arguments))
        chat.ask(user("", tall))
    assert chat.reused == first.started.prompt_tokens + (0 if "isaac" in chat.model else len(ids) - 1)


def test_after_a_stopped_answer(chat, photos):
    events = chat.engine.answer(request(chat.model, user("What?", photos[0]), budget=BUDGET))
    said = [next(event for event in events if isinstance(event, Token)).text for _ in range(3)]
    events.close()
    chat.ask(user("What?", photos[0]), assistant("".join(said)), user("Go on."))
    assert chat.encoded == 0
    assert chat.reused > 100


@pytest.mark.parametrize("steps", [2, 5])
def test_after_a_stop_before_the_first_token_no_step_is_done_twice(chat, clip_path, encoder_runs, steps, lockstep):
    chat.ask(user("Hi"))
    encoder_runs.clear()
    events = chat.engine.answer(request(chat.model, user("What?", clip_path), budget=BUDGET))
    for _ in range(1 + steps):
        next(events)
    events.close()
    before = len(encoder_runs)
    chat.ask(user("What?", clip_path))
    assert before > 0
    assert before + chat.encoded == len(encoder_runs) - chat.encoded  # the rest are the uncached run's


def test_a_new_image_in_a_later_turn(chat, photos):
    first = chat.ask(user("What?", photos[0]))
    one_image = chat.encoded
    chat.ask(user("What?", photos[0]), assistant(first.text), user("And this?", photos[1]))
    assert chat.encoded == one_image
    # Where images see each other, a new one changes what the first means.
    assert chat.reused == 0 if chat.two_way else chat.reused >= first.started.prompt_tokens - HEADER


def test_equal_ids_with_other_pixels_are_another_prefix(chat, photos):
    first = chat.ask(user("What?", *photos))
    assert chat.ask(user("What?", *reversed(photos))).started.prompt_tokens == first.started.prompt_tokens
    assert chat.encoded == 0
    assert chat.reused < 30
    chat.ask(user("What?", photos[0], photos[0]))
    assert chat.reused == 0 if chat.two_way else first.started.visual_tokens / 2 < chat.reused
    assert chat.computed > first.started.visual_tokens / 2


def test_a_file_replaced_under_its_name_and_one_copied_to_another(chat, photos, tmp_path):
    chat.ask(user("What?", shutil.copy(photos[0], tmp_path / "x.png")))
    chat.ask(user("What?", shutil.copy(photos[1], tmp_path / "x.png")))
    assert chat.encoded > 0
    assert chat.reused < 30
    chat.ask(user("What?", photos[0]))
    assert chat.encoded == 0
    assert chat.computed == 1


def test_a_changed_budget_or_system_prompt(chat, photos):
    large = chat.ask(user("What?", photos[0]))
    assert chat.ask(user("What?", photos[0]), budget=64).started.visual_tokens < large.started.visual_tokens
    assert chat.encoded > 0
    assert chat.reused < 30
    chat.ask(user("What?", photos[0]), system="Be brief.")
    assert chat.encoded == 0


def test_two_conversations_interleaved(chat, photos, clip_path):
    conversations = {"one": [user("What?", photos[0])], "other": [user("What?", clip_path)]}
    lengths = dict.fromkeys(conversations, 0)
    for round in range(3):
        for visitor, turns in conversations.items():
            answer = chat.ask(*turns, visitor=visitor)
            assert (chat.encoded == 0) == (round > 0)
            assert chat.reused >= lengths[visitor] - HEADER
            turns += [assistant(answer.text), user("More.")]
            lengths[visitor] = answer.started.prompt_tokens


def test_visitors_share_bundled_examples_and_nothing_else(chat, photos):
    first = chat.ask(user("A secret question", CAT), visitor="one")
    chat.ask(user("A secret question", CAT), visitor="other")
    assert chat.encoded == 0
    assert chat.reused >= first.started.visual_tokens
    assert chat.computed > len("A secret question")
    for options in ({"system": "A secret"}, {}):
        for visitor in (f"one with {options}", f"other with {options}"):
            chat.ask(user("What?", CAT if options else photos[0]), visitor=visitor, **options)
            assert chat.reused == 0
            assert (chat.encoded > 0) == (not options)


def test_caches_keep_to_one_limit_and_leave_with_their_model(tiny_model, photos):
    engine = Engine(Settings(device="cpu", cache_gb=0.0005))
    for name in ("qwen3_vl", "isaac", "qwen3_vl"):
        for visitor in "abcd":
            collect(engine.answer(replace(request(tiny_model(name), user("What?", *photos)), visitor=visitor)))
            assert 0 < engine.pool.count_cached_bytes() <= 500_000
    buffer = weakref.ref(engine.pool.models[-1].caches.prefixes.idle.buffers[0])
    engine.pool.keep_most_recent(0)
    assert buffer() is None


def test_a_step_that_fails_leaves_nothing_wrong_behind(chat, photos):
    chat.ask(user("What?", photos[0]))

    def fail(*_):
        raise RuntimeError("halfway")

    hook = chat.engine.pool.models[0].network.language_model.layers[1].register_forward_pre_hook(fail)
    with pytest.raises(RuntimeError, match="halfway"):
        chat.ask(user("What else?", photos[0]))
    hook.remove()
    chat.ask(user("What else?", photos[0]))


@settings(max_examples=15)
@given(
    st.lists(st.lists(st.sampled_from(["a" * 90, "b", "ab" * 70]), min_size=1, max_size=4), min_size=2, max_size=8),
    st.sampled_from([0.00005, 0.0002, 1]),
)
def test_any_order_of_branching_prompts_under_any_limit(tiny_model, uncached, prompts, cache_gb):
    engine = Engine(Settings(device="cpu", cache_gb=cache_gb))
    for at, words in enumerate(prompts):
        asked = request(tiny_model("qwen3_vl"), user("".join(words)), max_new_tokens=4)
        answer = collect(engine.answer(asked))
        assert token_ids(answer) == token_ids(collect(uncached.answer(asked)))
        assert engine.pool.count_cached_bytes() <= cache_gb * 1e9
        if cache_gb == 1 and words in prompts[:at]:
            assert answer.started.reused_tokens == answer.started.prompt_tokens - 1


@pytest.mark.parametrize("stops_at", ["the end", "a token", "the encoding"])
def test_no_cache_keeps_a_transient_request(tiny_model, photos, encoder_runs, stops_at):
    engine = Engine(Settings(device="cpu"))
    usual = request(tiny_model("qwen3_vl"), user("What is it?", photos[0]), max_new_tokens=20)
    events = engine.answer(replace(usual, is_transient=True))
    for event in events:
        is_encoding = getattr(event, "stage", "").startswith("Looking at")
        if (stops_at == "a token" and isinstance(event, Token)) or (stops_at == "the encoding" and is_encoding):
            break
    events.close()
    collect(engine.load(usual))  # The device takes this up only after it has ended the other.
    (loaded,) = engine.pool.models
    assert loaded.caches.nbytes == 0
    assert loaded.caches.features._interrupted is None
    assert collect(engine.answer(usual)).started.reused_tokens == 0
    assert loaded.caches.nbytes > 0
