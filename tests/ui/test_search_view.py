from dataclasses import replace

import pytest

from tests.scripted_engine import QWEN, ScriptedEngine
from tests.support import CAT, conversation_of, tags, talk, user, write_clip
from tests.ui.pages import Page, Server
from vlmdemo.chat.history.item import Item
from vlmdemo.core.notes import Note
from vlmdemo.core.settings import Settings
from vlmdemo.engine.answer import Finished, Scan, Token
from vlmdemo.engine.moments.hits import find_hits
from vlmdemo.media import Region, cut_region, open_media
from vlmdemo.ui.chat.tiles_panel import render_tiles_panel
from vlmdemo.ui.parts.reply.reply import render_reply
from vlmdemo.ui.parts.transcript.pacing import pace_redraws
from vlmdemo.ui.parts.transcript.transcript import Transcript
from vlmdemo.ui.server.pages import TabState
from vlmdemo.ui.visitor import Visitor

HALFWAY = Scan(
    input=0,
    frame_count=6,
    estimated_s=3.0,
    shortest_event_s=10.0,
    span=(0.0, 60.0),
    checks=((25.0, 0.1), (5.0, 0.0), (15.0, 1.0)),
    moments=((10.0, 20.0),),
    is_complete=False,
)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("clip") / "walk.mp4", count=60, fps=1)


@pytest.fixture
def chat(clip):
    """A chat whose search is halfway."""
    chat = talk(conversation_of(QWEN), ScriptedEngine(), user("a cat", clip))
    exchange = chat.get_exchange(0)
    exchange.question = replace(exchange.question, task="when")
    exchange.answer = replace(exchange.answer, tokens=[], finish=None, scan=HALFWAY)
    return chat


def find_values(html, name):
    return [attributes[name] for _, attributes in tags("".join(html)) if name in attributes]


def test_the_timeline_is_redrawn_around_an_unchanged_player(chat):
    exchange = chat.get_exchange(0)
    transcript = Transcript(Item("chat", "", chat))
    before = transcript.render_cell(0, 0, busy=True)
    assert "3 of 6 frames" in before["progress"]
    assert find_values(before["search"], "points") == ["83.3,94 250.0,6 416.7,85"]
    assert find_values(before["search"], "data-play") == find_values(before["search"], "data-ask-about")

    scan = replace(HALFWAY, checks=(*HALFWAY.checks, (35.0, 0.9)), moments=((10.0, 20.0), (30.0, 40.0)))
    exchange.answer.add(scan)
    assert list(pace_redraws([(exchange, scan)], has_spare_core=True, should_stop=lambda: False)) == [None]
    after = transcript.render_cell(0, 0, busy=True)
    assert find_values(after["search"], "data-play") == ["15.000,16.000", "35.000,36.000"]
    (scene,) = find_values(after["search"], "scene")
    assert find_values(before["search"], "scene") == [scene]


def test_the_times_of_a_moment_seek_to_its_first_and_last_hit(clip):
    chat = talk(conversation_of(QWEN), ScriptedEngine("0:10.0 to 0:20.0"), user("a cat", clip))
    chat.get_exchange(0).answer.scan = replace(HALFWAY, checks=(*HALFWAY.checks, (12.0, 0.9)))
    assert find_values(render_reply(chat, 0, 0)["answer"], "data-seek") == ["12.000", "15.000"]


def test_the_span_of_a_moments_hits_has_no_other_frame(tmp_path):
    (whole,) = open_media(write_clip(tmp_path / "fast.mp4", count=30, fps=30))
    scan = replace(HALFWAY, checks=((0.1, 0.0), (0.333, 1.0), (0.633, 1.0), (0.9, 0.0)))
    hits = find_hits(scan, (0.233, 0.783), whole.timeline.fps)
    assert cut_region(whole, Region(None, (hits.first_s, hits.end_s))).indices == range(10, 20)


def test_a_stopped_search_keeps_its_moments_and_says_how_far_it_got(chat):
    chat.get_exchange(0).answer.add(Finished("stopped"))
    parts = render_reply(chat, 0, 0)
    assert find_values(parts["search"], "data-play") == ["15.000,16.000"]
    assert "after 3 frames. It got to 0:25.0 of 1:00.0." in "".join(parts["search"])
    assert parts["progress"] == parts["next"] == ""


def test_not_found_says_what_may_have_been_missed_and_has_no_token_views(chat):
    for event in (replace(HALFWAY, moments=(), is_complete=True), Token(None, "Not found.", 1.0), Finished("stop")):
        chat.get_exchange(0).answer.add(event)
    parts = render_reply(chat, 0, 0)
    assert "less than 10 s may have been missed" in "".join(parts["search"])
    assert find_values(parts["views"], "data-view") == ["repeat"]


def test_the_tile_view_gives_the_plan_in_place_of_a_layout(clip, engine):
    chat = talk(conversation_of(QWEN), ScriptedEngine(), user("Hi", clip))
    controls = {"budget": "auto", "pruning": 0, "fields": "", "task": "when", "four_bit": False, "frames": "17"}
    html = render_tiles_panel(Visitor(), TabState("", controls, QWEN), chat, Settings(), engine)
    assert "17 frames" in html
    assert "visual token" not in html


def test_gaps_are_said_once_with_buttons_under_the_last_answer_only(clip):
    chat = talk(conversation_of(QWEN, budget=64), ScriptedEngine(), user("When?", clip))
    answer = chat.get_exchange(0).answer
    answer.started = replace(answer.started, notes=(Note("gaps", "<Far> apart."),))
    parts = render_reply(chat, 0, 0)
    assert parts["gaps"].startswith("<p>&lt;Far&gt; apart.</p>")
    assert find_values(parts["gaps"], "data-do") == ["more_frames", "search"]
    assert parts["notes"] == ""
    talk(chat, ScriptedEngine(), user("And?"))
    assert find_values(render_reply(chat, 0, 0)["gaps"], "data-do") == []


def test_only_an_answer_about_a_clip_gets_a_player_for_its_times(clip):
    chat = talk(conversation_of(QWEN), ScriptedEngine("At 0:12."), user("When?", clip), user("Sure?"), user("Hi", CAT))
    for turn, count in enumerate([1, 1, 0]):
        parts = render_reply(chat, turn, 0)
        assert len(find_values(parts["answer"], "data-seek")) == len(find_values(parts["player"], "scene")) == count


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    return Server().start(tmp_path_factory.mktemp("data"))


@pytest.mark.parametrize("kind", ["chat", "comparison"])
def test_the_buttons_for_gaps_ask_again_and_prepare_a_search(server, clip, kind):
    page = Page(server, kind)
    page.ask("When?", clip)
    exchange = page.item.conversation.get_exchange(0)
    (visual,) = exchange.visuals
    three_frames = replace(visual, layout=replace(visual.layout, frames=(0, 30, 59)))
    exchange.answer.started = replace(exchange.answer.started, visuals=(three_frames,))

    page.do("handle_action", do="more_frames")
    assert len(page.item.conversation) == 1
    assert server.engine.requests[-1].options.frames == 12
    assert not page.item.state.controls.get("frames")
    page.ask("And then?")
    assert server.engine.requests[-1].options.frames is None

    (update,) = page.do("handle_action", do="search")
    assert update[page.tab.task_buttons] == "when"
    assert update[page.tab.control_components["frames"]] == ""
    plan_count = sum(str(value).count('class="search-plan"') for value in update.values())
    assert plan_count == len(page.item.conversation.columns)
    assert set(update) <= page.tab.outputs
    assert page.warnings == []


@pytest.mark.parametrize("kind", ["chat", "comparison"])
def test_the_task_stays_chosen_after_a_search_until_new(server, clip, kind):
    page = Page(server, kind)
    page.ask("Hi", clip)
    page.do("handle_action", do="search")
    page.ask("a cat")
    page.ask("a dog")
    assert [question.task for question in page.item.conversation.questions] == [None, "when", "when"]
    (update,) = page.do("start_new_conversation")
    assert update[page.tab.task_buttons] == ""


def test_a_search_is_offered_only_for_a_message_with_one_clip(clip, tmp_path):
    other_clip = write_clip(tmp_path / "other.mp4", count=4)
    for other_file, is_offered in [(CAT, True), (other_clip, False)]:
        chat = talk(conversation_of(QWEN), ScriptedEngine(), user("When?", clip, other_file))
        answer = chat.get_exchange(0).answer
        answer.started = replace(answer.started, notes=(Note("gaps", "Far apart."),))
        assert ("search" in find_values(render_reply(chat, 0, 0)["gaps"], "data-do")) == is_offered


def test_nothing_is_prefetched_for_a_search(server, clip):
    page = Page(server)
    page.ask("Hi", clip)
    event = page.tab.open_item(Visitor(), "", page.item)
    assert page.tab._build_prefetch_request(event) is not None
    page.tab.set_controls(event, {"task": "when"})
    assert page.tab._build_prefetch_request(event) is None
