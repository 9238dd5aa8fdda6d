"""The option `frames`: what is sent of a clip, what Auto comes to, and the note on gaps between frames."""

import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.scripted_engine import ISAAC, MOLMO, QWEN
from tests.support import CAT, SMOLVLM, SMOLVLM2, ask, clip_of, conversation_of, picture_of, talk, user, write_clip
from vlmdemo.chat.export.script import make_script
from vlmdemo.cli import main
from vlmdemo.core.errors import UserError
from vlmdemo.core.options import Options
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.job import note_frame_gaps
from vlmdemo.engine.reading_budget import fit_auto_budget, plan_for_task
from vlmdemo.families.other.hosted import EstimatedGeometry, find_token_rule
from vlmdemo.families.other.layout import UnknownGeometry
from vlmdemo.families.plan import plan
from vlmdemo.families.request import Request, Turn
from vlmdemo.media import Region, cut_region
from vlmdemo.views.detail import list_detail_warnings, suggest_more_frames

MODELS = [QWEN, MOLMO, SMOLVLM, SMOLVLM2, ISAAC]
CLIP = clip_of((1280, 720), 30, 2700)  # 90 s
OTHERS = [
    UnknownGeometry(server_api="openai"),
    EstimatedGeometry(server_api="openai", rule=find_token_rule("gpt-4o")),
    EstimatedGeometry(server_api="openai", rule=find_token_rule("claude-sonnet-4-5")),
]


def lay_out(model, media=CLIP, task=None, **options):
    return plan_for_task(resolve(model), media, Options(**options), task, "cpu")


def list_refusals(visual):
    return [note.text for note in visual.notes if note.kind == "settings"]


@pytest.fixture(scope="module")
def long_clip(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("frames") / "long.mp4", 200)


@pytest.mark.parametrize("model", MODELS)
@settings(max_examples=40)
@given(
    size=st.tuples(st.integers(16, 2000), st.integers(16, 2000)),
    count=st.integers(1, 3000),
    frames=st.integers(1, 40) | st.integers(40, 1000),
    budget=st.none() | st.integers(1, 6000),
    server_api=st.sampled_from([None, "vllm", "openai"]),
)
def test_the_frames_are_sent_within_the_budget_and_the_context_or_a_note_says_why(
    model, size, count, frames, budget, server_api
):
    geometry = replace(resolve(model).geometry, server_api=server_api)
    (visual,) = plan(geometry, [clip_of(size, 30, count)], budget, frames=frames)
    layout = visual.layout
    assert list(layout.frames) == sorted(set(layout.frames))
    assert len(layout.frames) <= frames
    assert bool(list_refusals(visual)) == (len(layout.frames) < frames)
    assert budget is None or visual.tokens <= budget or layout.group_count == 1
    assert visual.tokens + geometry.estimate_framing_tokens(layout) < geometry.context


@pytest.mark.parametrize("model", [QWEN, ISAAC])
def test_more_frames_are_smaller_where_the_family_can_shrink_them(model):
    (few, _), (many, budget) = (lay_out(model, budget=512, frames=frames) for frames in (4, 32))
    assert (len(few.layout.frames), len(many.layout.frames), budget) == (4, 32, 512)
    assert many.layout.resized[0] < few.layout.resized[0] / 2


@pytest.mark.parametrize(("model", "sent", "needed"), [(SMOLVLM, 5, 2560), (SMOLVLM2, 5, 2560), (MOLMO, 3, 3240)])
def test_a_set_budget_wins_over_frames_of_a_fixed_cost_and_auto_rises(model, sent, needed):
    visual, _ = lay_out(model, budget=320, frames=40)
    assert len(visual.layout.frames) == sent
    assert f"A budget of {needed:,} would allow them all." in list_refusals(visual)[0]
    for budget in ("auto", needed):
        visual, chosen = lay_out(model, budget=budget, frames=40)
        assert (len(visual.layout.frames), visual.tokens, chosen, list_refusals(visual)) == (40, needed, needed, [])


def test_auto_rises_only_as_far_as_the_context_and_the_memory_go():
    visual, _ = lay_out(SMOLVLM, frames=500)
    assert "its context holds no more" in list_refusals(visual)[0]
    request = Request(SMOLVLM, (Turn.from_user("When?", [CLIP]),), Options(frames=40))
    chosen = fit_auto_budget(resolve(SMOLVLM), request, "cpu", memory_tokens=2000)
    assert 320 < chosen.budget < 1500
    assert "this machine's memory" in chosen.notes[0].text


@pytest.mark.parametrize("geometry", OTHERS)
@pytest.mark.parametrize("budget", [None, 12_000])
def test_a_model_of_no_family_gets_more_stills_at_a_smaller_size(geometry, budget):
    few, many = (plan(geometry, [CLIP], budget, frames=frames)[0].layout for frames in (2, 40))
    assert (len(few.frames), len(many.frames)) == (2, 40)
    assert many.sent_size[0] < few.sent_size[0]
    assert budget is None or many.visual_tokens <= budget


@pytest.mark.parametrize("model", MODELS)
def test_the_frames_of_a_span_reach_from_its_start_to_its_end(model):
    visual, _ = lay_out(model, cut_region(CLIP, Region(span=(10, 12))), frames=6)
    frames = visual.layout.frames
    assert (len(frames), frames[0], frames[-1]) == (6, visual.media.indices[0], visual.media.indices[-1])


@pytest.mark.parametrize("model", MODELS)
def test_pictures_and_searches_are_laid_out_as_without_it(model):
    picture = picture_of((1500, 2000))
    assert lay_out(model, picture, frames=60) == lay_out(model, picture)
    assert lay_out(model, task="when", frames=60) == lay_out(model, task="when")


@pytest.mark.parametrize("frames", [0, -1, 10_001])
def test_an_impossible_number_is_refused(frames):
    with pytest.raises(UserError, match="number of frames"):
        Options(frames=frames)


@pytest.mark.parametrize("model", MODELS)
def test_suggested_frames_close_the_gaps_in_a_few_steps(model):
    visual, _ = lay_out(model, clip_of((1280, 720), 30, 1800))
    for _ in range(3):
        if frames := suggest_more_frames(visual):
            visual, _ = lay_out(model, visual.media, frames=frames)
    assert not visual.has_gaps


def test_no_more_frames_are_suggested_where_the_budget_has_refused_some():
    assert suggest_more_frames(lay_out(SMOLVLM, budget=320, frames=20)[0]) is None


def test_a_question_has_a_note_on_gaps_but_a_search_or_a_whole_time_lapse_has_none():
    def list_notes(clip, task):
        request = Request(SMOLVLM, (Turn.from_user("a cat", [clip], task),))
        return note_frame_gaps(request, [lay_out(SMOLVLM, clip)[0]])

    (note,) = list_notes(CLIP, None)
    assert note.kind == "gaps"
    assert "only 5 frames of clip.mp4, with up to 23.0 s unseen" in note.text
    assert not list_notes(CLIP, "when")
    assert not list_notes(clip_of((640, 360), 0.2, 4), None)


def test_only_the_latest_files_have_a_note_on_gaps():
    span = cut_region(CLIP, Region(span=(40, 42)))
    search = (Turn.from_user("a cat", [CLIP], "when"), Turn.from_assistant("0:40.0 to 0:42.0"))
    visuals = [lay_out(SMOLVLM, clip)[0] for clip in (CLIP, span)]
    assert not note_frame_gaps(Request(SMOLVLM, (*search, Turn.from_user("What is it?", [span]))), visuals)
    assert note_frame_gaps(Request(SMOLVLM, (*search, Turn.from_user("What is it?"))), visuals[:1])


def test_a_served_clip_has_no_warning_about_pruning_that_was_not_set():
    (visual,) = plan(UnknownGeometry(server_api="openai"), [CLIP], None)
    assert "pruning" not in [note.kind for note in list_detail_warnings(visual)]


@pytest.mark.parametrize("model", [SMOLVLM, QWEN, MOLMO])
def test_a_server_and_a_script_get_the_frames_that_inspect_shows(fake_server, listing, long_clip, model):
    engine = Engine(listing(fake_server.entry(model, api="vllm")))
    exchange = talk(conversation_of("far", frames=45), engine, user("What?", long_clip)).get_exchange(0)
    (visual,) = exchange.visuals
    assert visual == lay_out("far", visual.media, frames=45)[0]
    assert json.dumps(fake_server.bodies).count("/9j/") == len(visual.layout.frames) == 45  # Each JPEG begins so.
    assert len(list(make_script("openai", exchange).frames.encode())) == 45


def test_an_answer_has_the_note_on_gaps_until_there_are_enough_frames(fake_server, listing, long_clip):
    engine = Engine(listing(fake_server.entry(MOLMO, api="vllm")))
    for turn, frames, has_note in [(user("?", long_clip), 4, 1), (user("?", long_clip), 20, 0), (user("?", CAT), 4, 0)]:
        notes = ask(engine, "far", turn, frames=frames).started.notes
        assert [note.kind for note in notes].count("gaps") == has_note


def test_ask_warns_of_gaps_under_each_answer_and_in_its_record(fake_server, listing, long_clip, tmp_path, capsys):
    listing(fake_server.entry(MOLMO, api="vllm"))
    command = ["ask", "When?", str(long_clip), "--frames=4", "--model=far", f"--settings={tmp_path / 'listed.toml'}"]
    assert main([*command, "--then=Sure?"]) == 0
    before_figures, *under_answers = capsys.readouterr().err.split("\n[")
    assert "unseen" not in before_figures
    assert len(under_answers) == 2
    for notes in under_answers:
        assert all(words in notes for words in ("6.7 s unseen", "--frames 16", "--task when"))
    assert main([*command, "--json"]) == 0
    assert any("6.7 s unseen" in note for note in json.loads(capsys.readouterr().out)["notes"])


def test_molmo2_gives_seconds_for_the_latest_clip_that_has_them_though_it_got_stills():
    clip = clip_of((1000, 1000), 10, 60)
    checkpoint = resolve(MOLMO)
    visuals = plan(checkpoint.geometry, [clip, cut_region(clip, Region(span=(2, 4)))], None)

    def find_tracks(coords):
        marks = checkpoint.get_grounding().parse(f'<tracks coords="{coords}">ball</tracks>', visuals).marks
        return [(mark.input, mark.times) for mark in marks]

    assert find_tracks("2.0 1 100 500;2.5 1 150 500;3.0 1 200 500") == [(1, (2.0, 2.5, 3.0))]
    assert find_tracks("0.0 1 100 500;3.0 1 200 500") == [(0, (0.0, 3.0))]
    assert find_tracks("2 1 100 500;3 1 200 500") == [(0, (1.0, 2.0))]  # These are the numbers of images.
