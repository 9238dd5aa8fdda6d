"""Each side runs in a process of its own, so that peak memory is its own too."""

import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from vlmdemo.cli.bench.measures import MEASURES, Case, Line, Samples, Skipped, line, with_peer
from vlmdemo.core.errors import UserError
from vlmdemo.engine.checkpoints import Checkpoint, resolve, use_entries
from vlmdemo.engine.gpu_probe import guess_device_kind
from vlmdemo.families.catalog import RELEASES, choose_model_for_device


def benchmark(case: Case, random_weights: bool, say: Callable[[str], None]) -> Iterator[Line]:
    """The case's measures are in the order of MEASURES."""
    measures = case.measures
    case = replace(case, settings=replace(case.settings, stop_on_repeat=False))  # random weights loop at once
    with tempfile.TemporaryDirectory() as folder:
        if of_model := [name for name in measures if name not in ("video_read", "prefill_pruned")]:
            yield from _model_lines(case, of_model, random_weights, Path(folder), say)
        if "video_read" in measures:
            say("Making a two-minute clip, and reading it")
            ours, baseline = _apart("video", "measure", Path(folder) / "clip.mp4", case.runs)
            yield line("video_read", ours, baseline, {})
        if "prefill_pruned" in measures:
            yield _pruning_line(case, random_weights, Path(folder), say)


def _pruning_line(case: Case, random_weights: bool, folder: Path, say: Callable[[str], None]) -> Line:
    checkpoint = _checkpoint(case)
    if not checkpoint.geometry.can_prune:
        able = next(release.id for release in RELEASES if release.geometry.can_prune)
        reason = f"This model does not prune video. Try --model {able} --only prefill_pruned"
        return line("prefill_pruned", {"prefill_pruned": []}, Skipped(reason), {})
    case, about = _with_weights(case, checkpoint, random_weights, folder, say)
    say("Measuring the prefill of a clip, whole and pruned")
    samples = _apart("pruning", "measure", case)
    return line("prefill_pruned", samples, samples, about | {key: samples[key][0] for key in ("device", "tokens")})


def _checkpoint(case: Case) -> Checkpoint:
    checkpoint = resolve(case.model or choose_model_for_device(guess_device_kind(case.settings.device)))
    if checkpoint.server or checkpoint.adapter:
        raise UserError(f"{checkpoint.id} has a server or an adapter, which the baseline has not. Name its id instead.")
    return checkpoint


def _with_weights(
    case: Case, checkpoint: Checkpoint, random_weights: bool, folder: Path, say: Callable[[str], None]
) -> tuple[Case, dict[str, Any]]:
    """The case with a model that can be loaded here, and what its lines say of that model."""
    random_weights = random_weights or (checkpoint.release is not None and not checkpoint.is_downloaded)
    if random_weights and not (folder / "config.json").exists():
        say(f"Building {checkpoint.id} with random weights")
        _apart("random_weights", "write_checkpoint", checkpoint.id, folder, case.settings)
    about = {"model": checkpoint.id, "weights": "random" if random_weights else "real"}
    return replace(case, model=str(folder) if random_weights else checkpoint.id), about


def _model_lines(
    case: Case, measures: list[str], random_weights: bool, folder: Path, say: Callable[[str], None]
) -> Iterator[Line]:
    served = case.peer and _apart("peer", "served_model", case.peer, _checkpoint(case).id)  # first, to fail early
    case, about = _with_weights(case, _checkpoint(case), random_weights, folder, say)
    ours: Samples = {}
    if measures != ["decode_4bit"]:
        say("Measuring vlmdemo")
        ours |= _apart("ours", "measure", case)
    if "decode_4bit" in measures:
        say("Measuring vlmdemo in 4-bit")
        ours |= _apart("ours", "measure_4bit", case)
    baseline: Samples | Skipped = {}
    if not all(MEASURES[name].own_baseline for name in measures):
        say("Measuring generate")
        try:
            baseline = _apart("baseline", "measure", case)
        except UserError as error:
            baseline = Skipped(str(error))
    peer = None
    if served:
        say(f"Measuring {served} on the peer")
        try:
            peer = _apart("peer", "measure", case, served)
        except UserError as error:
            about["peer_error"] = str(error)
    about["device"] = ours["device"][0]
    for name in measures:
        four_bit = name == "decode_4bit"
        facts = about | {"precision": ours["precision_4bit" if four_bit else "precision"][0]}
        if name == "decode" and not isinstance(baseline, Skipped):
            facts["same_tokens"] = ours["token_ids"][0] == baseline["token_ids"][0]
        if name in ("decode", "decode_4bit"):
            facts["step"] = ours["step_4bit" if four_bit else "step"][-1]
        record = line(name, ours, baseline, facts)
        yield with_peer(record, peer) if peer else record


def _apart(module: str, function: str, *arguments: Any) -> Any:
    """By name, so that this process never imports torch."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        try:
            return process.submit(_call, module, function, arguments).result()
        except BrokenProcessPool:
            raise UserError(f"A process of the benchmark ({module}) was killed, probably for want of memory.") from None


def _call(module: str, function: str, arguments: tuple[Any, ...]) -> Any:
    use_entries(entry for each in arguments if isinstance(each, Case) for entry in each.settings.entries)
    return getattr(import_module(f"{__package__}.{module}"), function)(*arguments)
