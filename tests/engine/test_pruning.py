"""Efficient Video Sampling."""

import json

import av
import numpy as np
import pytest
import torch

from tests.support import DATA, ask, assistant, clip_of, noise, request, token_ids, user, write_clip
from vlmdemo.engine.local.sequence import select_kept_tokens
from vlmdemo.families.catalog import find_release
from vlmdemo.families.plan import plan

GEOMETRY = find_release("Qwen/Qwen3-VL-2B-Instruct").geometry
ROWS = [row for row in json.loads((DATA / "geometry.json").read_text())["videos"] if "error" not in row["qwen3_vl"]]


@pytest.fixture(scope="module")
def moving_square(tmp_path_factory):
    """Four pairs of frames, 8 by 6 tokens. In pair n a square fills the token at row 2, column 2n."""
    path = tmp_path_factory.mktemp("square") / "square.mkv"
    with av.open(path, "w") as container:
        stream = container.add_stream("ffv1", 2, width=256, height=192, pix_fmt="bgr0")
        for number in range(8):
            image, left = noise((256, 192)), 64 * (number // 2)
            image.paste("red", (left, 64, left + 32, 96))
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row['duration_s']}s")
def test_kept_counts(row):
    clip = clip_of((row["width"], row["height"]), row["fps"], row["total_frames"])
    for rate, expected in row["qwen3_vl"]["evs_kept_tokens"].items():
        (visual,) = plan(GEOMETRY, [clip], None, float(rate))
        assert visual.tokens == expected == select_kept_tokens(torch.rand(visual.layout.visual_tokens, 4), visual).sum()


def test_ties_go_to_the_earlier_token():
    (visual,) = plan(GEOMETRY, [clip_of((64, 64), 2, 8)], None, 0.5)
    assert select_kept_tokens(torch.ones(16, 4), visual).tolist() == [True] * 8 + [False] * 8


def test_the_tokens_around_a_moving_square_are_kept(engine, tiny_model, moving_square):
    started = ask(engine, tiny_model("qwen3_vl"), user("What?", moving_square), pruning=1 - 54.5 / 192).started
    kept = np.frombuffer(started.kept[0], np.uint8).reshape(4, 6, 8)
    assert started.visual_tokens == 54
    assert kept[0].all()
    for pair in (1, 2, 3):  # where it was, and where it is
        assert np.argwhere(kept[pair]).tolist() == [[2, 2 * pair - 2], [2, 2 * pair]]


def test_tokens_are_scored_with_their_deepstack_features_as_in_vllm(engine, tiny_model, tmp_path):
    question = user("What?", write_clip(tmp_path / "clip.mp4", 40, size=(320, 192)))
    started = ask(engine, tiny_model("qwen3_vl"), question, pruning=0.5, max_new_tokens=1).started
    network = engine.pool.models[-1].network
    (visual,) = started.visuals
    runs = list(network.pixels.preprocess(visual))
    with torch.inference_mode():
        output = network.model.model.get_image_features(
            torch.cat([run["pixels"] for run in runs]), torch.cat([run["grid"] for run in runs]), return_dict=True
        )
    embeddings = torch.cat(output.pooler_output)
    whole_rows = torch.cat([embeddings, *map(torch.cat, output.deepstack_features)], dim=-1)
    assert list(started.kept[0]) == select_kept_tokens(whole_rows, visual).tolist()
    assert list(started.kept[0]) != select_kept_tokens(embeddings, visual).tolist()


def test_rate_0_is_no_pruning_at_all(engine, tiny_model, moving_square, logits):
    runs = []
    for options in ({}, {"pruning": 0.0}, {"pruning": 0.5}):
        engine.pool.trim_caches(0)
        runs.append((ask(engine, tiny_model("qwen3_vl"), user("What?", moving_square), **options).started, logits()))
    assert runs[0][0] == runs[1][0]
    assert torch.equal(runs[0][1], runs[1][1])
    assert not torch.allclose(runs[0][1][0], runs[2][1][0])
    assert runs[0][0].prompt_tokens - runs[2][0].prompt_tokens == 96


def test_pruning_equals_hiding_the_dropped_tokens_from_the_whole_model(engine, tiny_model, moving_square, logits):
    """Which holds only if kept tokens keep their positions, and the deep features get the same mask."""
    model, question = tiny_model("qwen3_vl"), user("What?", moving_square)
    kept = ask(engine, model, question, pruning=0.6, max_new_tokens=1).started.kept[0]
    network = engine.pool.models[-1].network
    (visual,) = plan(network.geometry, question.media, None)
    prompt, runs = network.prompter.build([question], [visual]), list(network.pixels.preprocess(visual))
    seen = torch.ones(len(prompt.ids), dtype=torch.long)
    seen[prompt.slots] = torch.tensor(list(kept))
    with torch.inference_mode():
        expected = network.model(
            input_ids=torch.tensor([prompt.ids]),
            attention_mask=seen[None],
            position_ids=network.to_position_ids(network.compute_positions(prompt)),
            pixel_values_videos=torch.cat([run["pixels"] for run in runs]),
            video_grid_thw=torch.tensor([[4, 12, 16]]),
            use_cache=False,
        ).logits[0, -1]
    assert torch.allclose(logits()[0], expected, atol=2e-4)


def test_a_follow_up_reuses_the_pruned_prefix_and_another_rate_does_not(engine, tiny_model, moving_square):
    model, question = tiny_model("qwen3_vl"), user("What?", moving_square)
    first = ask(engine, model, question, pruning=0.5)
    turns = question, assistant(first.text), user("Why?")
    cached, other = (ask(engine, model, *turns, pruning=rate) for rate in (0.5, 0.7))
    assert cached.started.reused_tokens >= first.started.prompt_tokens
    for rate, answer in ((0.5, cached), (0.7, other)):
        engine.pool.trim_caches(0)
        assert token_ids(ask(engine, model, *turns, pruning=rate)) == token_ids(answer)


def test_dropped_tokens_get_no_attention(engine, tiny_model, moving_square):
    asked = tiny_model("qwen3_vl"), user("What?", moving_square)
    kept = ask(engine, *asked, pruning=0.5).started.kept[0]
    *_, attention = engine.compute_attention(request(*asked, pruning=0.5), [])
    assert bytes(weight > 0 for weight in attention.weights[0]) == kept


def test_other_families_say_that_they_do_not_prune(engine, tiny_model, moving_square):
    started = ask(engine, tiny_model("molmo2"), user("What?", moving_square), pruning=0.5).started
    assert started.kept == (None,)
    assert any("Not pruned" in note.text for note in started.notes)
