"""That the benchmark runs and reports soundly. No figure is held to a bound here."""

import json
from dataclasses import replace

import av
import pytest

from tests.support import CAT, ask, assistant, user
from vlmdemo.cli import main
from vlmdemo.cli.bench import baseline, ours, peer, random_weights, video
from vlmdemo.cli.bench.measures import MEASURES, Case, Skipped, add_peer, make_line
from vlmdemo.cli.doctor import tiny
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.families.catalog import ONE_OF_EACH_FAMILY, find_release

OF_MODEL = [name for name in MEASURES if name != "video_read" and "32k" not in name]
CPU = Settings(device="cpu")


@pytest.mark.slow
def test_prints_a_line_for_each_measure(tiny_model, capsys):
    only = [word for name in OF_MODEL for word in ("--only", name)]
    assert main(["bench", "--model", tiny_model("qwen3_vl"), "--device", "cpu", "--json", *only]) == 0
    lines = {each["measure"]: each for each in map(json.loads, capsys.readouterr().out.splitlines())}
    assert list(lines) == OF_MODEL
    for name, each in lines.items():
        ratio = each["ours"] / each["baseline"]
        assert each["gain"] == pytest.approx(ratio if name.startswith("decode") else 1 / ratio)
    assert lines["prefill_pruned"]["tokens"] == [275, 1100]
    assert lines["decode"]["same_tokens"] is True
    assert lines["decode_4bit"]["precision"] == "4bit-int4"
    assert lines["decode_4bit"]["baseline"] == lines["decode"]["baseline"]


@pytest.mark.parametrize("name", ["molmo2", "idefics3", "smolvlm2"])
def test_both_sides_do_the_same_task(tiny_model, name):
    case = Case(tiny_model(name), CPU, 1)
    assert ours.measure(case)["token_ids"] == baseline.measure(case)["token_ids"]


def test_a_peer_gets_the_same_work(fake_server, tiny_model, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "not for this server")
    fake_server.script = [{"content": "word "}] * 20
    case = Case(
        tiny_model("isaac"), CPU, 1, ("decode_sampled", "decode_8_at_once"), fake_server.url.removesuffix("/v1")
    )
    samples, bodies = peer.measure(case, peer.find_served_model(case.peer, "owner/name")), fake_server.bodies
    assert [body["temperature"] for body in bodies if body["max_tokens"] == 40] == [0] * 5 + [0.7] * 3
    assert sum(body["max_tokens"] == 128 for body in bodies) == 27
    assert set(fake_server.keys) == {"Bearer none"}
    record = add_peer(make_line("decode", {"decode": [10.0]}, {"decode": [5.0]}, {}), samples)
    assert record["peer_model"] == "served"
    assert record["peer_gain"] == pytest.approx(10 / record["peer"])


def test_a_peer_that_cannot_be_used_says_why(fake_server):
    fake_server.models = ["one", "Name-Q8_0.gguf"]
    assert peer.find_served_model(fake_server.url, "owner/name") == "Name-Q8_0.gguf"
    with pytest.raises(UserError, match="It has: one, Name"):
        peer.find_served_model(fake_server.url, "owner/other")
    fake_server.refusal = 401, "No."
    with pytest.raises(UserError, match="PEER_API_KEY"):
        peer.measure(Case("x", CPU, 1, peer=fake_server.url), "one")


def test_a_missing_baseline_is_skipped(tiny_model):
    skipped = baseline.measure(Case(tiny_model("isaac"), CPU, 1))
    record = make_line("decode", {"decode": [1.0, None, 3.0]}, skipped, {})
    assert record["ours"] == 2.0
    assert record["baseline"] is None
    assert record["gain"] is None
    assert "Isaac" in record["skipped"]


def test_pruning_is_skipped_where_the_model_has_none(tiny_model, capsys):
    assert main(["bench", "--model", tiny_model("isaac"), "--json", "--only", "prefill_pruned"]) == 0
    assert "does not prune" in json.loads(capsys.readouterr().out)["skipped"]


def test_makes_its_own_clip_and_does_without_decord(tmp_path, monkeypatch):
    monkeypatch.setattr(video, "find_spec", lambda name: None)
    samples, skipped = video.measure(tmp_path / "clip.mp4", 1, seconds=2)
    assert len(samples["video_read"]) == 3
    assert skipped == Skipped("decord is not installed.")
    with av.open(tmp_path / "clip.mp4") as container:
        stream = container.streams.video[0]
        assert stream.codec.name == "h264"
        assert stream.height == 720
        assert stream.frames == 60


@pytest.mark.parametrize("model", ONE_OF_EACH_FAMILY)
@pytest.mark.slow
def test_builds_a_catalog_model_with_random_weights(engine, model, tmp_path, monkeypatch):
    release = find_release(model)
    decoder = replace(tiny.DECODER, vocab=20_000, tied=release.decoder.tied)
    shrunk = replace(release, tower=tiny.TOWER, decoder=decoder, million_parameters=3)
    monkeypatch.setattr(random_weights, "find_release", lambda _: shrunk)
    monkeypatch.setattr(random_weights.Pool, "check_fits", lambda *_, **__: None)
    random_weights.write_checkpoint(model, tmp_path, CPU)
    first = ask(engine, tmp_path, user("What?", CAT))
    second = ask(engine, tmp_path, user("What?", CAT), assistant(first.text), user("Why?"))
    assert len(first.tokens) == 8
    assert second.started.prompt_tokens - first.started.prompt_tokens < 50  # the answer reads back as a few tokens


def test_random_weights_need_a_catalog_model_that_fits(tmp_path):
    with pytest.raises(UserError, match="not in the catalog"):
        random_weights.write_checkpoint("someone/tuned", tmp_path, CPU)
    with pytest.raises(UserError, match="needs about"):
        random_weights.write_checkpoint("allenai/Molmo2-8B", tmp_path, replace(CPU, memory_gb=1))
