"""A trainer may save to a model's folder, or delete it, at any moment."""

import hashlib
import shutil
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save, save_file

from tests.support import ask, collect, request, token_ids, user
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.engine.answer import Progress, Token
from vlmdemo.engine.background import run_in_thread
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.engine import Engine
from vlmdemo.families.network import Network


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model("qwen3_vl"), tmp_path / "tuned")


def new_engine(**settings):
    return Engine(Settings(device="cpu", stop_on_repeat=False, **settings))


def other_weights(folder):
    return {name: tensor.flip(0) for name, tensor in load_file(folder / "model.safetensors").items()}


def save_again(folder):
    weights = other_weights(folder)
    (folder / "model.safetensors").unlink()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def start_long_answer(engine, model, visitor):
    events = engine.answer(replace(request(model, user("Hi"), max_new_tokens=20_000), visitor=visitor))
    next(event for event in events if isinstance(event, Token))
    return events


class Occupant:
    """An answer that is read without a pause, so that it keeps its place on the device until it is stopped."""

    def __init__(self, engine, model, visitor):
        self._events, self._stopped = start_long_answer(engine, model, visitor), False
        self._reading = run_in_thread(self._read, daemon=True)

    def _read(self):
        for _ in self._events:
            if self._stopped:
                break
        self._events.close()

    def stop(self):
        """End the answer, and raise any error that it had."""
        self._stopped = True
        self._reading.result(60)


def enqueue(engine, asked):
    events = engine.answer(replace(asked, visitor="queued"))
    next(event for event in events if isinstance(event, Progress) and "earlier request" in event.message)
    return events


def test_a_checkpoint_keeps_the_revision_that_it_was_resolved_with(folder):
    checkpoint = resolve(str(folder))
    revision = checkpoint.revision
    save_again(folder)
    assert checkpoint.revision == revision
    assert resolve(str(folder)).revision != revision


def test_a_folders_revision_is_the_one_that_stored_batch_results_hold(folder):
    files = sorted(path for path in folder.iterdir() if path.suffix in (".json", ".jinja", ".txt", ".safetensors"))
    stamp = repr([(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files])
    assert resolve(str(folder)).revision == "local-" + hashlib.sha256(stamp.encode()).hexdigest()[:12]


def test_an_answer_that_was_queued_during_a_save_has_the_tokens_of_its_revision(folder, steady_threads):
    engine, asked = new_engine(max_running=2), request(folder, user("Hello"), max_new_tokens=40)
    before = collect(new_engine().answer(asked))
    staying, leaving = Occupant(engine, folder, "staying"), Occupant(engine, folder, "leaving")
    queued = enqueue(engine, asked)
    save_again(folder)
    leaving.stop()
    answer = collect(queued)
    staying.stop()
    after = collect(new_engine().answer(asked))
    tokens_by_revision = {each.started.revision: token_ids(each) for each in (before, after)}
    assert token_ids(before) != token_ids(after)
    assert token_ids(answer) == tokens_by_revision[answer.started.revision]


def test_a_save_during_a_load_does_not_label_the_old_weights_as_new(folder, monkeypatch):
    load_weights, saves = Network.from_pretrained, [folder]

    def load_then_save(*arguments, **options):
        model = load_weights(*arguments, **options)
        if saves:
            save_again(saves.pop())
        return model

    monkeypatch.setattr(Network, "from_pretrained", load_then_save)
    answer = ask(new_engine(), folder, user("Hi"))
    fresh = ask(new_engine(), folder, user("Hi"))
    assert answer.started.revision == fresh.started.revision
    assert token_ids(answer) == token_ids(fresh)


def test_a_folder_that_changes_during_every_load_is_refused(folder, monkeypatch):
    load_weights = Network.from_pretrained

    def save_then_load(*arguments, **options):
        save_again(folder)
        return load_weights(*arguments, **options)

    monkeypatch.setattr(Network, "from_pretrained", save_then_load)
    engine = new_engine()
    with pytest.raises(UserError, match="changed while it was waiting or loading"):
        ask(engine, folder, user("Hi"))
    assert engine.pool.models == ()


def test_overwriting_the_weights_in_place_does_not_change_a_running_answer(folder, lockstep, steady_threads):
    engine = new_engine(dtype="bfloat16")  # that of the file, so that loading need not copy a tensor
    asked = request(folder, user("Hi"), max_new_tokens=30)
    expected = token_ids(collect(engine.answer(asked)))
    events = engine.answer(asked)
    first = next(event for event in events if isinstance(event, Token))
    content = save(other_weights(folder), {"format": "pt"})
    with (folder / "model.safetensors").open("r+b") as file:
        file.write(content)
    assert [first.id, *(event.id for event in events if isinstance(event, Token))] == expected


def test_deleting_the_folder_of_a_queued_request_ends_only_that_request(folder, tiny_model):
    engine = new_engine(max_running=2)
    bystander, leaving = (Occupant(engine, tiny_model("isaac"), visitor) for visitor in ("bystander", "leaving"))
    queued = enqueue(engine, request(folder, user("Hi")))
    shutil.rmtree(folder)
    leaving.stop()
    try:
        with pytest.raises(UserError, match="tuned"):
            collect(queued)
    finally:
        bystander.stop()
