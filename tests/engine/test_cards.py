"""The licence that a model's card states, in the list of models, a report and an export."""

import shutil
import socket

import pytest

from tests.scripted_engine import ISAAC, MOLMO
from vlmdemo.core.settings import ModelEntry, Server, Settings
from vlmdemo.engine.checkpoints import registry, resolve
from vlmdemo.engine.downloads import download
from vlmdemo.engine.offers import describe_model
from vlmdemo.evals.batches.reporting.document import find_terms, render_models
from vlmdemo.families.catalog import find_release
from vlmdemo.ui.parts.selector.selector import _render_row

MODEL = "someone/tuned"
MIT = "mit (from its model card)"
UNKNOWN = "licence unknown"


@pytest.fixture
def folder(tiny_model, tmp_path):
    return write_card(shutil.copytree(tiny_model("isaac"), tmp_path / "tuned at last"), "license: mit")


def write_card(folder, metadata):
    (folder / "README.md").write_text(f"---\n{metadata}\n---\n# A model\n", encoding="utf-8")
    return folder


def read_licence(model, source=None):
    return find_terms("a", str(model), source).licence


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        ("license: mit", MIT),
        ("license: other\nlicense_name: qwen-research", "qwen-research (from its model card)"),
        ("license: other", "other (from its model card)"),
        ("license: [mit, gemma]", "mit, gemma (from its model card)"),
        ("license: cc-by-nc-4.0", "cc-by-nc-4.0 (from its model card), non-commercial"),
        ("license: unknown", UNKNOWN),
        ("tags: [a]", UNKNOWN),
        ("license: [unclosed", UNKNOWN),
        ("- a list", UNKNOWN),
        ("license: {a: b}", UNKNOWN),
        ('license: "\\e[2Jmit"', UNKNOWN),
        (f"license: {'x' * 200}", UNKNOWN),
    ],
)
def test_a_folders_card_gives_its_licence(folder, metadata, expected):
    assert read_licence(write_card(folder, metadata)) == expected


def test_a_missing_or_unreadable_card_is_no_error(folder):
    (folder / "README.md").write_bytes(b"\xff\xfe\x00")
    assert read_licence(folder) == UNKNOWN
    (folder / "README.md").unlink()
    assert read_licence(folder) == UNKNOWN


def test_a_card_stays_text_and_never_allows_commercial_use(folder, engine):
    write_card(folder, "license: other\nlicense_name: <img src=x>")
    offer = describe_model(resolve(str(folder)), engine.pool, Settings())
    assert offer.commercial is None
    for html in (_render_row(offer, is_chosen=False, is_owner=True), render_models([find_terms("a", str(folder))])):
        assert "&lt;img src=x&gt; (from its model card)<" in html


def test_an_entry_has_the_card_of_its_own_weights_alone(folder, monkeypatch):
    listed = ModelEntry(name="ours", id=str(folder))
    alike = ModelEntry(name="far", id="private", like=str(folder), server=Server("http://127.0.0.1/v1", "private"))
    monkeypatch.setattr(registry, "_settings_entries", {"ours": listed, "far": alike})
    assert read_licence("ours", source=folder.name) == MIT
    assert read_licence("ours", source=f"{folder.name} + lora") == f"{MIT}; its adapter's licence is unknown"
    assert read_licence("ours", source="an/earlier-one") == UNKNOWN
    assert read_licence("far", source="private") == UNKNOWN


@pytest.mark.parametrize(("model", "licence"), [("private", None), (MOLMO, find_release(MOLMO).licence)])
def test_a_served_model_is_not_offered_under_the_licence_of_one_that_it_is_like(engine, monkeypatch, model, licence):
    server = Server("http://127.0.0.1/v1", model, api="openai")
    alike = ModelEntry(name="far", id=model, like=ISAAC, server=server)
    monkeypatch.setattr(registry, "_settings_entries", {"far": alike})
    assert describe_model(resolve("far"), engine.pool, Settings()).licence == licence


def test_a_card_comes_with_a_hub_models_files_and_is_then_read_offline(folder, fake_hub, monkeypatch):
    fake_hub.folders[MODEL] = folder
    assert read_licence(MODEL) == UNKNOWN
    assert fake_hub.revisions == set()
    card = resolve(MODEL).folder / "README.md"
    assert read_licence(MODEL) == MIT
    card.unlink()
    list(download(resolve(MODEL)))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("A connection was opened."))
    assert read_licence(MODEL) == MIT
    card.unlink()  # An earlier release fetched no card.
    assert resolve(MODEL).is_downloaded
