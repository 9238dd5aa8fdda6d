"""A hub that accepts connections and never answers: every call times out, and an answer can be stopped."""

import json
import select
import shutil
import socket
from contextlib import closing, suppress

import pytest
from huggingface_hub import constants, hf_api

from tests.support import SMOLVLM, ask, request, user
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.engine.answer import Progress
from vlmdemo.engine.background import run_in_thread
from vlmdemo.engine.checkpoints import hub, resolve
from vlmdemo.engine.downloads import download
from vlmdemo.engine.offers import describe_model, describe_models

MODEL = "someone/tuned"
HANG_S = 15  # far longer than anything here should take


class SilentHub:
    def __init__(self, listener, monkeypatch):
        self._listener, self._monkeypatch = listener, monkeypatch

    def begin(self):
        url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._monkeypatch.setenv("HF_ENDPOINT", url)
        self._monkeypatch.setattr(constants, "ENDPOINT", url)
        self._monkeypatch.setattr(hf_api.api, "endpoint", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        self._monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)

    def was_called(self):
        return bool(select.select([self._listener], [], [], 0)[0])

    def accept_all(self):
        """Return the connections that were made to it."""
        connections = []
        while self.was_called():
            connections.append(self._listener.accept()[0])
        return connections


@pytest.fixture
def silent_hub(fake_hub, monkeypatch):
    """The fake hub answers until `begin` is called."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        silent = SilentHub(listener, monkeypatch)
        yield silent
        for connection in silent.accept_all():  # or a call that was stopped would go on retrying during other tests
            with connection, suppress(OSError):
                connection.recv(65536)
                connection.sendall(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")


@pytest.fixture
def short_timeouts(monkeypatch):
    """Call the result to shorten the timeouts, once the hub need not answer any more."""

    def shorten():
        monkeypatch.setattr(hub, "LOOKUP_TIMEOUT_S", 0.5, raising=False)
        monkeypatch.setattr(hub, "LISTING_TIMEOUT_S", 0.5, raising=False)

    return shorten


def without_hanging(work):
    return run_in_thread(work, daemon=True).result(HANG_S)


def test_choosing_a_model_times_out_and_hangs_up(silent_hub, short_timeouts):
    silent_hub.begin()
    short_timeouts()
    with pytest.raises(UserError, match=r"someone/tuned.*the hub did not answer"):
        without_hanging(lambda: resolve(MODEL))
    (connection,) = silent_hub.accept_all()
    with connection:
        connection.settimeout(HANG_S)
        assert connection.makefile("rb").read().startswith(b"GET")  # which returns when the client has hung up


def test_a_list_of_models_waits_for_the_hub_only_once(engine, fake_hub, silent_hub, short_timeouts, tiny_model):
    models = ["someone/first", "someone/second"]
    for model in models:
        fake_hub.folders[model] = tiny_model("isaac")
        describe_model(resolve(model), engine.pool, Settings())
    silent_hub.begin()
    short_timeouts()
    found = without_hanging(lambda: describe_models([*models, "someone/unseen"], engine.pool, Settings()))
    assert [(each.model, each.download_bytes) for each in found] == [(model, None) for model in models]
    connections = silent_hub.accept_all()
    for connection in connections:
        connection.close()
    assert len(connections) == 1


@pytest.fixture(params=["settings", "weights", "adapter", "tokenizer"])
def model_lacking(request, listing, tiny_model, fake_server):
    """The name of a model that has to get one kind of file from the hub."""
    listing(
        {"id": tiny_model("isaac"), "name": "adapter", "adapter": "someone/lora"},
        {"id": SMOLVLM, "name": "tokenizer", "url": fake_server.url},
    )
    return {"settings": MODEL, "weights": SMOLVLM}.get(request.param, request.param)


def test_an_answer_that_waits_for_the_hub_reports_progress_and_stops(engine, silent_hub, model_lacking):
    silent_hub.begin()

    def wait_then_stop():
        with closing(engine.answer(request(model_lacking, user("Hi")))) as events:
            next(event for event in events if silent_hub.was_called())
            return [next(events), next(events)]

    assert all(isinstance(event, Progress) for event in without_hanging(wait_then_stop))


def test_an_answer_that_waits_for_the_hub_times_out(engine, silent_hub, short_timeouts):
    silent_hub.begin()
    short_timeouts()
    with pytest.raises(UserError, match="the hub did not answer"):
        without_hanging(lambda: ask(engine, SMOLVLM, user("Hi")))


def test_a_model_on_a_server_answers_without_its_tokenizer(engine, silent_hub, short_timeouts, listing, fake_server):
    listing({"id": SMOLVLM, "name": "served", "url": fake_server.url})
    silent_hub.begin()
    short_timeouts()
    assert without_hanging(lambda: ask(engine, "served", user("Hi"))).finish == "stop"


def test_a_load_does_not_call_the_hub_for_what_a_checkpoint_names(engine, silent_hub, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("llava"), tmp_path / "model")
    named = {"audio_tokenizer_class": "DacModel", "audio_tokenizer_name_or_path": "someone/codec"}
    (folder / "audio_tokenizer_config.json").write_text(json.dumps(named))
    silent_hub.begin()
    with pytest.raises(UserError, match="cannot be loaded"):
        without_hanging(lambda: ask(engine, folder, user("Hi")))
    assert not silent_hub.was_called()


def test_a_download_that_stalls_times_out(fake_hub, tiny_model, monkeypatch):
    fake_hub.folders[MODEL], fake_hub.stalls = tiny_model("isaac"), True
    steps = download(resolve(MODEL))
    next(step for step in steps if "model.safetensors" in fake_hub.fetched)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0)
    monkeypatch.setattr("vlmdemo.engine.checkpoints.transfer.STALL_TIMEOUT_S", 0.5, raising=False)
    with pytest.raises(UserError, match="received nothing"):
        without_hanging(lambda: list(steps))
    assert fake_hub.hung_up.wait(HANG_S)


def test_settings_that_came_in_part_are_not_taken_for_the_whole(fake_hub, tiny_model, tmp_path, monkeypatch):
    fake_hub.folders[MODEL] = shutil.copytree(tiny_model("qwen3_vl"), tmp_path / "model")
    fetch = hub.huggingface_hub.hf_hub_download

    def fetch_all_but_the_template(repo, name, **options):
        if name == "chat_template.jinja":
            raise TimeoutError
        return fetch(repo, name, **options)

    with monkeypatch.context() as patch:
        patch.setattr(hub.huggingface_hub, "hf_hub_download", fetch_all_but_the_template)
        with pytest.raises(UserError):
            resolve(MODEL)
    assert (resolve(MODEL).folder / "chat_template.jinja").exists()
