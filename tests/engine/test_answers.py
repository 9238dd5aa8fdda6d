"""Streaming, stopping, sampling and the ways an answer ends."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tests import reference, tiny
from tests.support import CAT, ask, request, token_ids, user
from vlmdemo.core.errors import UserError
from vlmdemo.core.options import Options
from vlmdemo.core.settings import Settings
from vlmdemo.engine.answer import Answer, Started, Token
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.local.generation import Detokenizer
from vlmdemo.engine.local.sampling import Sampler


def advance(events, until):
    return next(event for event in events if until(event))


def draws(sampler, logits, count):
    tokens = []
    for _ in range(count):
        tokens.append(int(sampler(logits)))
        sampler.accept(tokens[-1])
    return torch.tensor(tokens)


@pytest.fixture
def engine():
    return Engine(Settings(device="cpu"))


@pytest.fixture
def copy(tiny_model, tmp_path):
    return shutil.copytree(tiny_model("qwen3_vl"), tmp_path / "copy")


def test_closing_stops_between_crops_and_frees_the_device(engine, tiny_model, lockstep):
    events = engine.answer(request(tiny_model("idefics3"), user("What?", CAT), budget="released"))
    advance(events, lambda event: isinstance(event, Started))
    runs = []
    engine.pool.models[0].network.model.model.vision_model.register_forward_hook(lambda *_: runs.append(1))
    advance(events, lambda event: event.message.endswith("crop 3 of 13"))
    events.close()
    assert len(runs) == 2
    assert len(ask(engine, tiny_model("idefics3"), user("Hi")).tokens) == 8


def test_each_step_may_run_on_another_thread(engine, tiny_model):
    events, answer = engine.answer(request(tiny_model("molmo2"), user("What?", CAT))), Answer()
    while not answer.finish:
        with ThreadPoolExecutor(1) as thread:
            event, leaked = thread.submit(lambda: (next(events), torch.is_inference_mode_enabled())).result()
        answer.add(event)
        assert not leaked
    events.close()
    assert token_ids(answer) == token_ids(ask(engine, tiny_model("molmo2"), user("What?", CAT)))


def test_ends_at_a_stop_token_of_the_checkpoint(engine, tiny_model, copy):
    ids = token_ids(ask(engine, tiny_model("qwen3_vl"), user("Hi")))
    tiny.edit_json(copy / "generation_config.json", eos_token_id=[ids[-1]])
    answer = ask(engine, copy, user("Hi"), max_new_tokens=50)
    assert token_ids(answer) == ids[: ids.index(ids[-1]) + 1]
    assert answer.finish == "stop"


def test_the_context_bounds_prompt_and_answer(engine, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("isaac"), tmp_path / "short")
    tiny.edit_json(folder / "config.json", max_sequence_length=100)
    with pytest.raises(UserError, match=r"150 of them visual.*room for 100.*Lower the budget"):
        ask(engine, folder, user("What?", CAT))
    assert engine.pool.models == ()
    with pytest.raises(UserError, match="Shorten the text"):
        ask(engine, folder, user("x" * 100))
    answer = ask(engine, folder, user("x" * 75), max_new_tokens=50)
    assert answer.started.prompt_tokens + len(answer.tokens) == 100
    assert answer.finish == "context"


def test_a_seed_repeats_a_sampled_answer(engine, tiny_model):
    def sample(**options):
        return ask(engine, tiny_model("isaac"), user("Hi"), **{"temperature": 1.5} | options)

    drawn, greedy = sample(), sample(temperature=0, seed=3)
    assert token_ids(sample(seed=drawn.started.seed)) == token_ids(drawn)
    assert token_ids(sample(seed=1)) != token_ids(sample(seed=2))
    assert greedy.started.seed is None
    assert token_ids(sample(top_p=1e-6)) == token_ids(sample(temperature=1e-9)) == token_ids(greedy)


def test_sampling_follows_temperature_and_top_p():
    sampler = Sampler(Options(temperature=0.5, top_p=0.9, seed=0))
    drawn = draws(sampler, torch.tensor([0.5, 0.3, 0.15, 0.05]).log(), 2000)
    assert (drawn.bincount() / 2000).tolist() == pytest.approx([25 / 34, 9 / 34], abs=0.03)


def test_top_k_comes_before_top_p_as_in_transformers():
    logits = torch.randn(50, generator=torch.Generator().manual_seed(0)) * 2
    expected = logits[None]
    for warper in (TemperatureLogitsWarper(1.5), TopKLogitsWarper(8), TopPLogitsWarper(0.8)):
        expected = warper(None, expected)
    sampler = Sampler(Options(temperature=1.5, top_k=8, top_p=0.8, seed=0))
    shares = draws(sampler, logits, 4000).bincount(minlength=50) / 4000
    assert torch.equal(shares > 0, expected[0].isfinite())
    torch.testing.assert_close(shares, expected[0].softmax(-1), atol=0.025, rtol=0)


def test_the_presence_penalty_counts_once_for_each_token_of_the_answer():
    sampler = Sampler(Options(presence_penalty=1.5))
    assert draws(sampler, torch.tensor([3.0, 2.0, 1.0]), 4).tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 1, "top_k": 5}])
def test_overflow_is_an_error_and_not_a_row_of_nonsense(engine, tiny_model, value, sampling):
    ask(engine, tiny_model("isaac"), user("Hi"))
    head = engine.pool.models[0].network.model.lm_head
    head.register_forward_hook(lambda module, inputs, logits: logits.index_fill(-1, torch.tensor(3), value))
    with pytest.raises(UserError, match="VLMDEMO_DTYPE=float32"):
        ask(engine, tiny_model("isaac"), user("Hi"), **sampling)


def test_characters_that_span_tokens_stream_whole(tiny_model):
    tokenizer = reference.processor_of(tiny_model("qwen3_vl")).tokenizer
    stream = Detokenizer(tokenizer)
    assert [text for id in tokenizer.encode("a写🐈<|image_pad|>") if (text := stream.add(id))] == [
        *"a写🐈",
        "<|image_pad|>",
    ]


@pytest.mark.parametrize(
    ("opened", "raw", "reasoning", "text"),
    [
        (True, "Hm.\n</think>\n\nA cat.", "Hm.", "A cat."),
        (True, "Hm, still", "Hm, still", ""),
        (False, "<think>\n\n</think>\n\nA cat.", "", "A cat."),
        (False, "<think>Hm.</think>A cat.", "Hm.", "A cat."),
        (False, " The tag </think> ends it.", "", "The tag </think> ends it."),
    ],
)
def test_reasoning_is_kept_apart(opened, raw, reasoning, text):
    answer = Answer(started=Started("m", "float32", 0, 1, 0, None, None, opened), tokens=[Token(0, raw, 1.0)])
    assert answer.reasoning == reasoning
    assert answer.text == text


def test_a_thinking_checkpoint_starts_inside_its_reasoning(engine, tiny_model):
    answer = ask(engine, tiny_model("thinking"), user("Hi"))
    assert answer.reasoning
    assert answer.text == ""


def test_running_out_of_memory_says_what_to_lower_and_the_next_request_works(engine, tiny_model):
    ask(engine, tiny_model("isaac"), user("Hi"))
    ask(engine, tiny_model("qwen3_vl"), user("Hi"))
    tower = engine.pool.models[-1].network.model.model.visual
    hook = tower.register_forward_pre_hook(lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(UserError, match=r"ran out of memory.*Lower the budget"):
        ask(engine, tiny_model("qwen3_vl"), user("What?", CAT))
    hook.remove()
    assert len(engine.pool.models) == 1
    assert len(ask(engine, tiny_model("qwen3_vl"), user("What?", CAT)).tokens) == 8
