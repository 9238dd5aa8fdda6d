"""Running the sides of the benchmark for one model, and putting their samples together.

Each side runs in a process of its own, so that its peak memory is its own too.
"""

import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from vlmdemo.cli.bench.measures import MEASURES, Case, Line, Samples, Skipped, add_peer, make_line
from vlmdemo.core.errors import UserError
from vlmdemo.engine.checkpoints import Checkpoint, resolve, use_entries
from vlmdemo.engine.gpu_probe import guess_device_kind
from vlmdemo.families.catalog import RELEASES, choose_model_for_device


def run_benchmark(case: Case, random_weights: bool, report: Callable[[str], None]) -> Iterator[Line]:
    """Yield a line for each of the case's measures. `report` is told what is being measured."""
    case = replace(case, settings=replace(case.settings, stop_on_repeat=False))  # Random weights loop at once.
    with tempfile.TemporaryDirectory() as folder:
        benchmark = _Benchmark(case, random_weights, Path(folder), report)
        answer_measures = [name for name in case.measures if name not in ("video_read", "prefill_pruned")]
        if answer_measures:
            yield from benchmark.measure_answers(answer_measures)
        if "video_read" in case.measures:
            yield benchmark.measure_video_reading()
        if "prefill_pruned" in case.measures:
            yield benchmark.measure_pruning()


class _Benchmark:
    """The measures of one case. `folder` takes the clip and any checkpoint with random weights."""

    def __init__(self, case: Case, random_weights: bool, folder: Path, report: Callable[[str], None]) -> None:
        self._case = case
        self._random_weights = random_weights
        self._folder = folder
        self._report = report

    def measure_answers(self, names: list[str]) -> Iterator[Line]:
        """Yield the lines of these measures, which are those of first tokens, decoding and memory."""
        checkpoint = self._resolve_model()
        peer_model = None
        if self._case.peer:  # It is asked first, so that a wrong address fails at once.
            peer_model = _run_in_process("peer", "find_served_model", self._case.peer, checkpoint.id)
        case, facts = self._provide_weights(checkpoint)

        ours = self._sample_ours(case, names)
        baseline = self._sample_baseline(case, names)
        peer = None
        if peer_model:
            self._report(f"Measuring {peer_model} on the peer")
            try:
                peer = _run_in_process("peer", "measure", case, peer_model)
            except UserError as error:
                facts["peer_error"] = str(error)

        facts["device"] = ours["device"][0]
        for name in names:
            line = make_line(name, ours, baseline, facts | _describe_run(name, ours, baseline))
            yield add_peer(line, peer) if peer else line

    def measure_video_reading(self) -> Line:
        self._report("Making a two-minute clip, and reading it")
        ours, baseline = _run_in_process("video", "measure", self._folder / "clip.mp4", self._case.runs)
        return make_line("video_read", ours, baseline, {})

    def measure_pruning(self) -> Line:
        checkpoint = self._resolve_model()
        if not checkpoint.geometry.can_prune:
            suggestion = next(release.id for release in RELEASES if release.geometry.can_prune)
            reason = f"This model does not prune video. Try --model {suggestion} --only prefill_pruned"
            return make_line("prefill_pruned", {}, Skipped(reason), {})
        case, facts = self._provide_weights(checkpoint)
        self._report("Measuring the prefill of a clip, whole and pruned")
        samples = _run_in_process("pruning", "measure", case)
        facts |= {"device": samples["device"][0], "tokens": samples["tokens"][0]}
        return make_line("prefill_pruned", ours=samples, baseline=samples, facts=facts)  # They hold both prefills.

    def _resolve_model(self) -> Checkpoint:
        model = self._case.model or choose_model_for_device(guess_device_kind(self._case.settings.device))
        checkpoint = resolve(model)
        if checkpoint.server or checkpoint.adapter:
            raise UserError(
                f"{checkpoint.id} has a server or an adapter, which the baseline has not. Name its id instead."
            )
        return checkpoint

    def _provide_weights(self, checkpoint: Checkpoint) -> tuple[Case, dict[str, Any]]:
        """Return the case with a model that can be loaded here, and the facts that its lines give about that model.

        A catalog model that is not downloaded gets random weights, which are built once.
        """
        is_missing = checkpoint.release is not None and not checkpoint.is_downloaded
        if not (self._random_weights or is_missing):
            return replace(self._case, model=checkpoint.id), {"model": checkpoint.id, "weights": "real"}
        if not (self._folder / "config.json").exists():
            self._report(f"Building {checkpoint.id} with random weights")
            _run_in_process("random_weights", "write_checkpoint", checkpoint.id, self._folder, self._case.settings)
        return replace(self._case, model=str(self._folder)), {"model": checkpoint.id, "weights": "random"}

    def _sample_ours(self, case: Case, names: list[str]) -> Samples:
        samples: Samples = {}
        needs_full_precision = names != ["decode_4bit"]
        if needs_full_precision:
            self._report("Measuring vlmdemo")
            samples |= _run_in_process("ours", "measure", case)
        if "decode_4bit" in names:
            self._report("Measuring vlmdemo in 4-bit")
            samples |= _run_in_process("ours", "measure_4bit", case)
        return samples

    def _sample_baseline(self, case: Case, names: list[str]) -> Samples | Skipped:
        if all(MEASURES[name].own_baseline for name in names):
            return {}
        self._report("Measuring generate")
        try:
            return _run_in_process("baseline", "measure", case)
        except UserError as error:
            return Skipped(str(error))


def _describe_run(name: str, ours: Samples, baseline: Samples | Skipped) -> dict[str, Any]:
    """Return how this measure was taken: the precision, the kind of decode step, and whether both sides agreed."""
    if name == "decode_4bit":
        return {"precision": ours["precision_4bit"][0], "step": ours["step_4bit"][-1]}
    facts = {"precision": ours["precision"][0]}
    if name == "decode":
        if not isinstance(baseline, Skipped):
            facts["same_tokens"] = ours["token_ids"][0] == baseline["token_ids"][0]
        facts["step"] = ours["step"][-1]  # The decoder can change its kind of step as it runs.
    return facts


def _run_in_process(module: str, function: str, *arguments: Any) -> Any:
    """Call a function of this package in a new process. Only that process imports its module, and so torch."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        try:
            return process.submit(_call_by_name, module, function, arguments).result()
        except BrokenProcessPool:
            raise UserError(f"A process of the benchmark ({module}) was killed, probably for want of memory.") from None


def _call_by_name(module: str, function: str, arguments: tuple[Any, ...]) -> Any:
    for argument in arguments:
        if isinstance(argument, Case):
            use_entries(argument.settings.entries)  # A new process does not know the settings file's models.
    return getattr(import_module(f"{__package__}.{module}"), function)(*arguments)
