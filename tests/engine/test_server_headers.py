"""A model's server gets its own key, and nothing else that the environment holds."""

import os

import pytest

from tests import fake_server as stand_in
from tests.support import ask, conversation_of, talk, user
from vlmdemo.chat.export.script import make_script
from vlmdemo.cli.bench import peer
from vlmdemo.engine.checkpoints.servers import add_server
from vlmdemo.engine.engine import Engine


@pytest.fixture
def heard(monkeypatch, tmp_path):
    """The headers of each request to the stand-in, in an environment that is full of other services' secrets."""
    (tmp_path / "netrc").write_text("default login leaked password leaked")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: leaked\nauthorization: Bearer leaked\nUser-Agent: leaked")
    for name in ("ORG_ID", "PROJECT_ID", "API_KEY", "ADMIN_KEY"):
        monkeypatch.setenv(f"OPENAI_{name}", "leaked")
    monkeypatch.setenv("FAR_KEY", "own")
    requests = []

    def record(handler, *_):
        requests.append(handler.headers)

    monkeypatch.setattr(stand_in._Handler, "log_request", record)
    return requests


def check(headers, key):
    assert "leaked" not in str(headers)
    assert headers.get_all("Authorization") == [f"Bearer {key}"]


def server_script(listing, entry):
    conversation = conversation_of("far")
    talk(conversation, Engine(listing(entry)), user("Hi"))
    return make_script("openai", conversation.threads[0][-1]).source


@pytest.mark.parametrize(("setting", "key"), [({}, "none"), ({"key_env": "FAR_KEY"}, "own")])
def test_a_question_carries_only_the_servers_own_key(heard, fake_server, listing, setting, key):
    assert ask(Engine(listing(fake_server.entry("served", **setting))), "far", user("Hi")).text == "A cat."
    check(heard[-1], key)


def test_asking_for_a_servers_models_carries_no_secret(heard, fake_server):
    add_server(fake_server.url)
    check(heard[-1], "none")


def test_the_benchmarks_peer_gets_only_its_own_key(heard, fake_server, monkeypatch):
    monkeypatch.setenv("PEER_API_KEY", "own")
    peer.find_served_model(fake_server.url, "owner/name")
    check(heard[-1], "own")


def test_the_script_carries_no_secret(heard, fake_server, listing):
    script = server_script(listing, fake_server.entry("served"))
    exec(script.replace("http://127.0.0.1:8000/v1", fake_server.url), {})
    assert len(heard) == 2
    check(heard[-1], "none")


def test_the_script_sends_a_key_only_to_the_address_that_is_given_for_it(heard, fake_server, listing, monkeypatch):
    script = server_script(listing, fake_server.entry("served", key_env="FAR_KEY"))
    assert "127.0.0.1" not in script
    assert "FAR_KEY_URL" not in os.environ
    with pytest.raises(KeyError, match="FAR_KEY_URL"):
        exec(script, {})
    monkeypatch.setenv("FAR_KEY_URL", fake_server.url)
    exec(script, {})
    assert len(heard) == 2
    check(heard[-1], "own")
