"""The search for the task `when`. Most tests script the model: it says yes to a frame that has red in it."""

import base64
import io
import pickle
import threading
from dataclasses import replace
from types import SimpleNamespace

import av
import numpy as np
import pytest
from PIL import Image

from tests import tiny
from tests.scripted_engine import QWEN
from tests.support import CAT, SMOLVLM, ask, assistant, clip_of, collect, request, user
from vlmdemo.core.errors import ModelUnable, UserError
from vlmdemo.core.options import Options
from vlmdemo.core.settings import Settings
from vlmdemo.core.units import format_clock
from vlmdemo.engine.answer import Answer, Finished, Scan, Started, Token
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.local.encoding import VisionTower
from vlmdemo.engine.moments import frames, plan
from vlmdemo.engine.moments.plan import plan_search
from vlmdemo.engine.moments.question import read_words, write_question
from vlmdemo.engine.moments.search import prepare_search, run_search
from vlmdemo.evals.batches.reading.true_spans import parse_spans
from vlmdemo.families.layout import Visual
from vlmdemo.families.request import Turn
from vlmdemo.media import Region, cut_region, open_media
from vlmdemo.views.times import link_times

CPU = SimpleNamespace(kind="cpu", zero_gpu=False)
FPS = 10


@pytest.fixture(autouse=True)
def forget_earlier_searches(monkeypatch):
    monkeypatch.setattr(frames, "_thumbnails", {})
    plan._check_times_s.clear()


def write_scene(path, duration_s, events, is_static=False):
    """A grey scene, which flickers unless it is static. During each event it has a red square of 8 pixels."""
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", FPS, {"preset": "ultrafast"}, width=320, height=192)
        for index in range(round(duration_s * FPS)):
            pixels = np.full((192, 320, 3), 120 if is_static else 40 + index * 37 % 170, np.uint8)
            if any(start <= index / FPS < end for start, end in events):
                pixels[96:104, 240:248] = (255, 0, 0)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
    return open_media(path)[0]


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    return write_scene(tmp_path_factory.mktemp("scene") / "scene.mp4", 90, [(41.3, 43.8)])


def has_red(image):
    pixels = np.asarray(image.convert("RGB")).astype(int)
    return bool((pixels[..., 0] - pixels[..., 1] > 100).any())


def when(clip, text="a red square"):
    return Turn.from_user(text, [clip], task="when")


class RedSpotter:
    """Answers as a local model does, in a quarter of a second."""

    def __init__(self, refused=""):
        self.requests, self.refused = [], refused

    def __call__(self, check):
        self.requests.append(check)
        (picture,) = check.media
        visual = Visual(picture, resolve(check.model).geometry.lay_out_image(picture.size, 64), 64)
        yield Started(check.model, "float32", 1, 80, 64, 64, None, False, visuals=(visual,))
        said, other = ("Yes", " no") if has_red(picture.load()) else (" No", "yes")
        if check.first_words:
            yield Token(1, said, 0.25, 0.6, ((other, 0.2), ("The", 0.2)), refused=self.refused)
        else:
            yield Token(1, f"<think>No idea yet.</think>{said}.", 0.25)
        yield Finished("stop")

    def search(self, clip, **options):
        return run_search(prepare_search(request(SMOLVLM, when(clip), **options), resolve(SMOLVLM), CPU), self)


def test_a_short_event_in_a_long_clip_is_found_with_its_edges(scene):
    model = RedSpotter()
    events = list(model.search(scene))
    answer = collect(pickle.loads(pickle.dumps(events)))
    ((start, end),) = answer.scan.moments
    assert (start, end) == pytest.approx((41.3, 43.8), abs=0.3)
    assert answer.text == f"0:{start:.1f} to 0:{end:.1f}"
    assert answer.scan.is_complete
    assert answer.finish == "stop"
    assert {probability for _, probability in answer.scan.checks} == {0.25, 0.75}
    assert len(model.requests) <= 50
    assert len(answer.started.visuals[0].layout.crops) == 1
    kinds = [type(event) for event in events]
    assert kinds.index(Started) < kinds.index(Scan) < kinds.index(Token)


@pytest.mark.parametrize("fps", [1, 10, 23.976, 30, 60])
def test_auto_samples_any_event_of_two_and_a_half_seconds(fps):
    planned = plan_search(clip_of((640, 360), fps, round(90 * fps)), resolve(SMOLVLM), Options(), CPU)
    assert np.diff(planned.indices).max() / fps <= planned.shortest_event_s <= 2.5
    assert planned.frame_count == 46


def test_a_long_clips_plan_is_capped_and_says_what_it_can_catch():
    planned = plan_search(clip_of((640, 360), 30, 30 * 1500), resolve(SMOLVLM), Options(), CPU)
    assert planned.describe() == "Checks 151 frames in about 4 min, and can catch an event of 10 s or longer."


def test_the_estimate_follows_the_measured_speed(scene):
    collect(RedSpotter().search(scene, frames=4))
    assert plan_search(scene, resolve(SMOLVLM), Options(), CPU).estimated_s == 50 * 0.25


def test_a_span_and_a_region_are_respected_and_times_are_the_whole_clips(scene):
    scan = collect(RedSpotter().search(cut_region(scene, Region(span=(42, 50))), frames=5)).scan
    assert (scan.frame_count, scan.span) == (5, (42, 50))
    assert all(42 <= time <= 50 for time, _ in scan.checks)
    assert scan.moments == (pytest.approx((42, 43.8), abs=0.3),)
    left_half = cut_region(scene, Region(box=(0, 0, 160, 192), span=(42, 50)))
    assert collect(RedSpotter().search(left_half)).text == "Not found."


def test_unchanged_frames_are_skipped_but_a_small_object_is_a_change(tmp_path):
    model = RedSpotter()
    scan = collect(model.search(write_scene(tmp_path / "still.mp4", 30, [(7, 10), (25, 30)], is_static=True))).scan
    assert scan.moments == (pytest.approx((7, 10), abs=0.3), pytest.approx((25, 30), abs=0.3))
    assert len(model.requests) == 4
    assert len(scan.checks) > 16


def test_stop_keeps_what_was_found(scene):
    answer = Answer()
    events = RedSpotter().search(scene)
    while not (answer.scan and answer.scan.moments):
        answer.add(next(events))
    events.close()
    ((start, end),) = answer.scan.moments
    assert 40 < start < end < 43.8
    assert not answer.scan.is_complete


def test_a_model_that_would_rather_reason_answers_in_words(scene):
    answer = collect(RedSpotter(refused="<think>").search(cut_region(scene, Region(span=(40, 46))), frames=4))
    assert {probability for _, probability in answer.scan.checks} == {0, 1}
    assert answer.scan.moments == (pytest.approx((41.3, 43.8), abs=0.3),)


@pytest.mark.parametrize("name", [*tiny.FAMILIES, "llava"])
def test_each_kind_of_local_model_gives_probabilities(engine, tiny_model, clip_path, name):
    turns = user("What?", CAT), assistant("A cat."), when(open_media(clip_path)[0])
    answer = ask(engine, tiny_model(name), *turns, frames=2, closer=True)
    assert answer.scan.is_complete
    assert len(answer.scan.checks) >= 2
    assert all(0 < probability < 1 for _, probability in answer.scan.checks)
    assert answer.started.visuals[answer.scan.input].media.path == clip_path

    follow_up = ask(engine, tiny_model(name), turns[-1], assistant(answer.text), user("Why?"), budget=64)
    assert "a red square" in follow_up.started.prompt
    assert answer.text in follow_up.started.prompt


def test_a_thinking_model_is_asked_for_words(engine, tiny_model, clip_path):
    with pytest.raises(ModelUnable, match=r"neither yes nor no .* empty or cut off"):  # Its weights are random.
        ask(engine, tiny_model("thinking"), when(open_media(clip_path)[0]), frames=1)


@pytest.mark.parametrize("is_batch_cell", [False, True])
def test_a_second_search_neither_decodes_nor_encodes(tiny_model, tmp_path, monkeypatch, is_batch_cell):
    engine = Engine(Settings(device="cpu"))
    clip = write_scene(tmp_path / "short.mp4", 0.4, [])
    encoded, encode = [], VisionTower.__call__
    monkeypatch.setattr(VisionTower, "__call__", lambda tower, batch: (encoded.extend(batch), encode(tower, batch))[1])

    def search(clip, text, visitor="one"):
        asked = request(tiny_model("idefics3"), when(clip, text), frames=4)
        return collect(engine.answer(replace(asked, visitor=visitor, is_batch_cell=is_batch_cell)))

    search(clip, "a cat")
    assert len(encoded) == 4
    assert len(search(replace(clip, decode=None), "a dog").scan.checks) == len(encoded) == 4
    search(clip, "a dog", visitor="another")
    assert len(encoded) == 8


def test_the_one_clip_among_pictures_is_searched(served, fake_server, scene):
    picture = open_media(CAT)[0]
    fake_server.write_reply = lambda body: "Yes." if sent_red(body) else "No."
    clip = cut_region(scene, Region(span=(41, 43)))
    answer = ask(served, "far", Turn.from_user("a cat", [picture, clip, picture], task="when"), frames=2)
    assert answer.scan.input == 1
    assert answer.scan.moments
    assert [visual.media for visual in answer.started.visuals] == [picture, clip, picture]


@pytest.mark.parametrize(("seconds", "text"), [(3599.9, "59:59.9"), (3599.99, "1:00:00.0"), (3620, "1:00:20.0")])
def test_times_have_hours_and_are_read_back(seconds, text):
    assert format_clock(seconds) == text
    assert parse_spans(f"0:01.0 to {text}") == [(1, round(seconds, 1))]
    assert f'="{round(seconds, 1):.3f}"' in link_times(f"At {text}.", clip_of((640, 360), 1, 4000))


def test_bad_input_is_refused(engine, scene):
    picture = open_media(CAT)[0]
    for turn, options, message in [
        (when(picture), {}, "chelsea.png is a picture"),
        (Turn.from_user("a cat", [scene, scene], task="when"), {}, "one video at a time"),
        (Turn.from_user("a cat", task="when"), {}, "needs a video"),
        (when(scene, " ?"), {}, "a thing or an event"),
        (when(scene), {"fields": "start,end"}, "cannot have fields"),
    ]:
        with pytest.raises(UserError, match=message):
            ask(engine, QWEN, turn, **options)


def sent_red(body):
    (part,) = [part for part in body["messages"][-1]["content"] if part["type"] == "image_url"]
    return has_red(Image.open(io.BytesIO(base64.b64decode(part["image_url"]["url"].partition(",")[2]))))


@pytest.fixture
def served(fake_server, listing):
    fake_server.prompt_tokens = 100
    return Engine(listing(fake_server.entry("gemma3:4b", price_in=2, price_out=10)))


def test_a_server_answers_in_words_and_its_costs_add_up(served, fake_server, scene):
    fake_server.write_reply = lambda body: "**Yes**, it does." if sent_red(body) else "No."
    answer = ask(served, "far", when(cut_region(scene, Region(span=(38, 48)))), frames=6)
    assert answer.scan.moments == (pytest.approx((41.3, 43.8), abs=0.3),)
    assert answer.started.cost == pytest.approx(len(fake_server.bodies) * (100 * 2 + 5 * 10) / 1e6)
    assert "for about $" in plan_search(scene, resolve("far"), Options(), CPU).describe()


def test_a_server_gets_several_frames_at_once(served, fake_server, scene):
    fake_server.write_reply, fake_server.gate = lambda body: "No", threading.Barrier(4)
    assert ask(served, "far", when(cut_region(scene, Region(span=(0, 0.4)))), frames=4).text == "Not found."


def test_an_unreadable_reply_is_not_a_no(served, fake_server, scene):
    turn = when(cut_region(scene, Region(span=(38, 48))))
    fake_server.write_reply = lambda body: "I cannot tell." if sent_red(body) else "No."
    answer = ask(served, "far", turn, frames=6)
    assert answer.text == "Not found, but 1 frame got no clear answer."
    assert any("neither yes nor no at 0:42.0" in note.text for note in answer.started.notes)

    fake_server.write_reply = lambda body: "A grey wall."
    with pytest.raises(ModelUnable, match=r"neither yes nor no .* 'A grey wall'\. Reword"):
        ask(served, "far", turn)


@pytest.mark.parametrize(
    ("reply", "probability"),
    [("Yes.", 1), ("no", 0), ("Answer: YES", 1), ("There is a cat, so the answer is yes.", 1), ("Nothing", None),
     ("No idea.", None), ("Yes or no?", None), ("", None),
     ("There is no such thing.", 0), ("I don\u2019t see a cat in this image", 0), ("There aren't any cats.", 0),
     ("The image does not show a cat.", 0), ("I cannot tell.", None), ("There is no way to tell.", None),
     ("I don't see an image.", None), ("There is no doubt that it is a cat.", None),
     ("I don't see a dog, but there is a cat.", None), ("There is no dog. A cat is there.", None)],
)  # fmt: skip
def test_replies_in_words(reply, probability):
    assert read_words(reply) == probability


@pytest.mark.parametrize(
    ("text", "question"),
    [
        ("a cat", "Is there a cat in this image?"),
        ("A red bus.", "Is there a red bus in this image?"),
        ("When does the cat appear?", "Is there the cat in this image?"),
        ("when is a STOP sign visible in the video", "Is there a STOP sign in this image?"),
        ("When can we see a dog?", "Is there a dog in this image?"),
        ("When is the door open?", "Is the door open in this image?"),
        ("the man falls", "Does this image show the man falls?"),
        ("Find the moment when the light is green", "Does this image show the light is green?"),
    ],
)
def test_the_users_words_become_a_question_about_one_frame(text, question):
    assert write_question(text) == f"{question} Answer yes or no."
