"""A server that restarts is waited for, and one that is gone for good costs the wait only once."""

import json
from contextlib import closing

import pytest

from tests.fake_server import DROP, WAIT, FakeServer
from tests.support import CAT, ask, request, user
from vlmdemo.chat.column import Column
from vlmdemo.cli import main
from vlmdemo.core.errors import ServerFailure
from vlmdemo.engine.answer import Finished, Progress, Token
from vlmdemo.engine.checkpoints import outages
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.remote import retries
from vlmdemo.evals.batches.running.progress import ProgressTracker

COMING_BACK = "Waiting for the server to come back"


@pytest.fixture
def served_engine(fake_server, listing, monkeypatch):
    monkeypatch.setattr(retries, "_MAX_BACKOFF_S", 0.02)
    monkeypatch.setattr(retries, "_MAX_BACKOFF_IN_OUTAGE_S", 0.02)
    return Engine(listing(fake_server.entry("served", timeout_s=30)))


def is_waiting(event):
    return isinstance(event, Progress) and event.stage == COMING_BACK


def count_waits_until_failure(served_engine):
    events = []
    with pytest.raises(ServerFailure, match="cannot be reached"):
        events.extend(served_engine.answer(request("far", user("Hi"))))
    return sum(map(is_waiting, events))


def run_batch(tmp_path):
    main(["batch", str(CAT), "--prompt=Hi", f"--settings={tmp_path}/listed.toml", "--model=far", f"--out={tmp_path}/o"])
    return json.loads((tmp_path / "o/results.jsonl").read_text())


def test_a_server_that_restarts_and_loads_is_waited_for(served_engine, fake_server):
    ask(served_engine, "far", user("Hi"))
    fake_server.close()
    events = served_engine.answer(request("far", user("Hi")))
    next(filter(is_waiting, events))
    column = Column("far")
    tracker = ProgressTracker(1, [column])
    assert "waiting for the server of far to come back" in tracker.describe("cat.png").stage  # A log shows only that.
    with closing(FakeServer(fake_server.server_port)):
        assert list(events)[-1] == Finished("stop")
    assert tracker.describe("cat.png").detail == "cat.png"


@pytest.mark.parametrize("status", [502, 503])
def test_a_gateway_or_a_server_that_loads_is_waited_for(served_engine, fake_server, status):
    fake_server.replies = [(status, {}, "Loading")] * 6
    assert ask(served_engine, "far", user("Hi")).text == "A cat."


def test_stop_ends_the_wait(served_engine, fake_server):
    fake_server.replies = [(503, {"Retry-After": 20}, "Loading")]
    events = served_engine.answer(request("far", user("Hi")))
    next(filter(is_waiting, events))
    assert is_waiting(next(events))  # The caller gets a turn during the pause.
    events.close()
    assert len(fake_server.bodies) == 1


def test_a_server_that_was_never_there_is_not_waited_for(served_engine, fake_server):
    fake_server.close()
    assert count_waits_until_failure(served_engine) == 0


def test_a_dead_server_is_waited_for_once_and_again_after_a_quiet_time(
    served_engine, fake_server, listing, monkeypatch
):
    ask(served_engine, "far", user("Hi"))
    served_engine = Engine(listing(fake_server.entry("served", timeout_s=0.5)))
    fake_server.close()
    assert count_waits_until_failure(served_engine) > 0
    assert count_waits_until_failure(served_engine) == 0
    monkeypatch.setattr(outages, "_FORGET_AFTER_S", 0)
    assert count_waits_until_failure(served_engine) > 0


@pytest.mark.parametrize("end", [DROP, {"error": {"message": "Engine died"}}])
def test_a_cell_that_breaks_off_is_asked_again(served_engine, fake_server, tmp_path, end):
    fake_server.scripts = [[{"content": "A d"}, end]]
    assert run_batch(tmp_path)["text"] == "A cat."


def test_a_cell_that_always_breaks_off_is_stored_as_a_failure(served_engine, fake_server, tmp_path):
    fake_server.script = [{"content": "A d"}, DROP]
    line = run_batch(tmp_path)
    assert "broke off" in line["error"]
    assert "text" not in line
    assert len(fake_server.bodies) == 3


def test_a_chat_is_asked_again_only_if_it_has_no_text_yet(served_engine, fake_server):
    fake_server.scripts = [[{"role": "assistant"}, DROP], [{"content": "A d"}, DROP]]
    events = []
    with pytest.raises(ServerFailure, match="broke off"):
        events.extend(served_engine.answer(request("far", user("Hi"))))
    assert [event.text for event in events if isinstance(event, Token)] == ["A d"]
    assert len(fake_server.bodies) == 2


def test_stop_closes_a_connection_of_the_shared_client(served_engine, fake_server):
    fake_server.script = [{"content": "A"}, WAIT]
    with closing(served_engine.answer(request("far", user("Hi")))) as events:
        next(event for event in events if isinstance(event, Token))
    assert fake_server.hung_up.wait(30)


def test_a_crash_without_a_message_points_to_the_servers_log(served_engine, fake_server):
    fake_server.replies = [(500, {}, {"error": {"message": "", "type": "InternalServerError"}})] * 3
    with pytest.raises(ServerFailure, match=r"\(HTTP 500\): it gave no reason.* in its log"):
        ask(served_engine, "far", user("Hi"))
