"""What is learnt from a particular server: vLLM's LoRAs and pruning, and Ollama's context."""

import json
import logging
import socket
from types import SimpleNamespace

import pytest
from huggingface_hub import hf_api

from tests import fake_server as stand_in
from tests.engine.test_any_server import delta, events
from tests.support import CAT, DATA, SMOLVLM, ask, user
from vlmdemo.engine.background import merge_streams
from vlmdemo.engine.checkpoints import Checkpoint, hub, resolve, servers_file
from vlmdemo.engine.checkpoints.registry import use_entries
from vlmdemo.engine.checkpoints.servers import add_server
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.remote.backend import _note_other_count
from vlmdemo.engine.remote.tokenizers import TokenizerDownloads
from vlmdemo.families.catalog import find_release

QWEN = "Qwen/Qwen3-VL-2B-Instruct"


def test_a_lora_has_the_family_and_the_context_of_its_parent(fake_server, listing, tmp_path):
    listing()
    use_entries([], tmp_path / "servers.json")
    fake_server.models = [QWEN, "tuned"]
    fake_server.details = {QWEN: {"max_model_len": 4096}, "tuned": {"max_model_len": None, "parent": QWEN}}
    base_name, lora_name = add_server(fake_server.url)
    lora = resolve(lora_name)
    assert lora_name.startswith("tuned at ")
    assert lora.family is find_release(QWEN).family
    assert lora.geometry.context == 4096
    assert lora.server.served_as == "tuned"
    assert add_server(fake_server.url) == [base_name, lora_name]
    assert [model.get("id") for model in json.loads((tmp_path / "servers.json").read_text())["models"]] == [None, QWEN]


@pytest.mark.parametrize("version", range(1, servers_file.VERSION + 1))
def test_each_format_of_the_added_servers_is_read_whole_and_kept(tmp_path, version):
    sample = (DATA / "formats" / f"servers-{version}" / "servers.json").read_text()
    file = tmp_path / "servers.json"
    file.write_text(sample)
    servers_file.remember_models(file, "http://127.0.0.1:1/v1", {"new": "new"})
    entries = servers_file.read_entries(file)
    models = json.loads(sample)["models"]
    for model in models:
        assert entries[model["name"]].id == model.get("id", model["served_as"])
    assert json.loads(file.read_text())["models"][:-1] == models


def test_a_low_count_for_a_video_is_not_blamed_on_the_budget():
    started = SimpleNamespace(visuals=[SimpleNamespace(layout=SimpleNamespace(is_video=True))])
    text = _note_other_count(started, 500, SimpleNamespace(tokens=900, plausible_tokens=range(890, 910))).text
    assert "--video-pruning-rate" in text
    assert "budget" not in text


@pytest.mark.parametrize(
    ("fingerprint", "picture_count", "context", "is_noted"),
    [
        ("fp_ollama", 6, 4096, True),
        ("fp_ollama", 6, None, True),
        ("fp_ollama", 6, 32768, False),
        ("fp_ollama", 4, 4096, False),
        ("b1234", 6, 4096, False),
    ],
)
def test_pictures_beyond_ollamas_context_get_a_note(
    fake_server, listing, fingerprint, picture_count, context, is_noted
):
    fake_server.replies = [events(delta("Cats.", "stop") | {"system_fingerprint": fingerprint})]
    if context:
        fake_server.pages["/api/ps"] = {"models": [{"name": "served:latest", "context_length": context}]}
    answer = ask(Engine(listing(fake_server.entry("gemma3:4b"))), "far", user("Hi", *[CAT] * picture_count))
    assert ("OLLAMA_CONTEXT_LENGTH" in str(answer.started.notes)) == is_noted


def test_a_servers_cookie_is_not_sent_back(fake_server, listing, monkeypatch):
    headers = []
    monkeypatch.setattr(stand_in._Handler, "log_request", lambda handler, *_: headers.append(handler.headers))
    fake_server.replies = [(200, {"Set-Cookie": "visitor=1"}, {"choices": [{"message": {"content": "A cat."}}]})]
    engine = Engine(listing(fake_server.entry("served")))
    for _ in range(2):
        ask(engine, "far", user("Hi"))
    assert [sent["Cookie"] for sent in headers] == [None, None]


def test_without_the_hub_a_tokenizer_is_tried_once_and_quietly(fake_hub, monkeypatch, caplog):
    listings = []
    list_repo_tree = hub.huggingface_hub.list_repo_tree

    def count_listing(*arguments, **options):
        listings.append(arguments)
        return list_repo_tree(*arguments, **options)

    monkeypatch.setattr(hub.huggingface_hub, "list_repo_tree", count_listing)
    monkeypatch.setattr(hub, "LOOKUP_TIMEOUT_S", 0.5)
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "propagate", True)
    checkpoint = Checkpoint.from_release(find_release(SMOLVLM))
    downloads = TokenizerDownloads()
    with socket.socket() as refusing:  # It is bound, and does not listen.
        refusing.bind(("127.0.0.1", 0))
        monkeypatch.setattr(hf_api.api, "endpoint", f"http://127.0.0.1:{refusing.getsockname()[1]}")
        list(merge_streams([downloads.add_tokenizer(checkpoint) for _ in range(8)]))
        assert list(downloads.add_tokenizer(checkpoint)) == []
    assert len(listings) == 1
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
