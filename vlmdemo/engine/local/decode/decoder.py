"""Takes each decode step in the fastest way that the model allows: graph, lean or plain."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from vlmdemo.core.errors import first_line
from vlmdemo.engine.local.decode import checks, recordings
from vlmdemo.engine.local.decode.batched import step_batched
from vlmdemo.engine.local.decode.graph import GraphStep, Recorder, choose_bucket, round_up_length
from vlmdemo.engine.local.decode.lean import LeanStep, Row, why_not_lean
from vlmdemo.engine.local.decode.single import SingleStep, can_step_single
from vlmdemo.engine.local.device_errors import is_out_of_memory
from vlmdemo.engine.local.devices import Device
from vlmdemo.engine.local.reuse.kv import KVCache
from vlmdemo.engine.local.reuse.shared import SharedCache
from vlmdemo.families.network import Network

# If no prefetch has recorded a graph, it is recorded after this many steps, so that it never delays the first words.
_STEPS_BEFORE_RECORDING = 32
_STEPS_BEFORE_RETRY = 256  # After a recording that failed or found no memory.
_MAX_RECORDING_FAILURES = 3  # Then graphs are given up for this model. A lack of memory does not count.
_MAX_UNUSED_GRAPHS = 16  # Destroying unused graphs means recording the others again, so they are left to gather.

# The made-up sequences of `measure_errors`. Their lengths differ, so that a batch of them needs padding.
_TRIAL_LENGTHS = (1, 5, 2)
_TRIAL_BLOCK_TOKENS = 64
_FIRST_TRIAL_TOKEN = 50  # Any ordinary token would do.

log = logging.getLogger(__name__)


class Decoder:
    """Takes the decode steps of one loaded model. `record` is None where CUDA graphs are not to be used."""

    def __init__(self, network: Network, shared: SharedCache, device: Device, record: Recorder | None) -> None:
        self._network = network
        self._shared = shared
        self._device = device
        self._record = record
        self._lean: LeanStep | None = None
        self._single: SingleStep | None = None  # A faster form of the lean step, for one sequence on a CPU.
        self._is_lean_step_checked = False
        self._steps_until_recording = _STEPS_BEFORE_RECORDING
        self._recording_failures = 0

        reason = why_not_lean(network)
        if reason:
            log.info("Decoding with the plain step, since %s.", reason)
        self._can_use_lean = not reason
        # How the latest step was taken, for `vlmdemo bench` to report: "graph", "lean" or "plain".
        self.method = "plain" if reason else "lean"

    def __call__(self, rows: Sequence[Row]) -> Tensor:
        """Take one step for these sequences, and return their logits, [rows, vocabulary]."""
        self.build_lean_step()
        for row in rows:
            row.kv.ensure_capacity(row.kv.length + 1)
        graph = self._find_or_record_graph(rows)
        try:
            if graph:
                self.method = "graph"
                return graph(rows)
            self.method = "lean" if self._lean else "plain"
            return self._step_without_graph(rows)
        except Exception:
            self._shared.abandon()  # A sequence may have been moved only halfway into its row.
            raise

    def build_lean_step(self) -> None:
        """Build the lean step if the model can use it. The first decode step calls this if nothing else has."""
        if self._can_use_lean and self._lean is None:
            # The fused weights replace the model's own, and so must not be inference tensors.
            with torch.inference_mode(False), torch.no_grad():
                self._lean = LeanStep(self._network)
            if can_step_single(self._network):
                self._single = SingleStep(self._network, self._lean)

    def plain_step(self, rows: Sequence[Row]) -> Tensor:
        """Return the logits from transformers' own layers, which take one sequence after another."""
        network = self._network
        states = []
        for kv, token, position in rows:
            ids = torch.tensor([token], device=network.model.device)
            is_slot = torch.zeros(1, dtype=torch.bool)
            positions = torch.full((network.position_axes, 1), position)
            length = kv.length
            try:
                states.append(network.forward(ids, is_slot, None, positions, kv))
            finally:
                kv.length = length  # transformers advanced it, which is left to the caller.
        return network.model.lm_head(torch.stack(states))

    @torch.inference_mode()
    def record_graph_for(self, kv: KVCache) -> None:
        """Record now the graph that this sequence would use alone, if graphs are in use."""
        if self._record and kv.length:
            self._steps_until_recording = 0  # Skip the countdown.
            self._find_or_record_graph([Row(kv, 0, kv.length)])
            # Start the countdown again, unless a failed recording has set a longer one.
            self._steps_until_recording = max(self._steps_until_recording, _STEPS_BEFORE_RECORDING)

    @torch.inference_mode()
    def measure_errors(self) -> dict[str, float]:
        """Return how far "lean" and "graph" are from the plain step, if they can be used. For `vlmdemo doctor`."""
        self.build_lean_step()
        if not self._lean:
            return {}
        rows = [self._make_trial_row(length) for length in _TRIAL_LENGTHS]
        separate_error = checks.measure_error(self._lean, self.plain_step, rows)
        batched_error = checks.measure_error(self._step_without_graph, self.plain_step, rows)
        single_error = checks.measure_error(self._step_without_graph, self.plain_step, rows[:1])
        errors = {"lean": max(separate_error, batched_error, single_error)}
        graph = self._record_graph(rows) if self._record else None
        if graph:
            errors["graph"] = checks.measure_error(graph, self.plain_step, rows)
        return errors

    def _make_trial_row(self, length: int) -> Row:
        """Return a new sequence of this many arbitrary tokens."""
        kv = KVCache(len(self._network.language_model.layers), _TRIAL_BLOCK_TOKENS)
        kv.reserve(length)
        for position in range(length):
            token = _FIRST_TRIAL_TOKEN + length + position
            self.plain_step([Row(kv, token, position)])
            kv.length += 1
        return Row(kv, 0, length)

    def _step_without_graph(self, rows: Sequence[Row]) -> Tensor:
        if not self._lean:
            return self.plain_step(rows)
        if self._single and len(rows) == 1:
            return self._single(rows[0])
        is_worth_batching = len(rows) > 1 and self._have_similar_lengths(rows)
        if is_worth_batching and self._reserve_shared_cache(rows, choose_bucket(rows).length):
            return step_batched(self._lean, self._shared, rows, self._device.attention_length_multiple)
        return self._lean(rows)

    def _have_similar_lengths(self, rows: Sequence[Row]) -> bool:
        """Return whether padding all sequences to the longest is faster than letting each attend on its own."""
        lengths = [row.kv.length for row in rows]
        padding = max(lengths) * len(rows) - sum(lengths)
        return padding <= self._device.max_padding_tokens * len(rows)

    def _reserve_shared_cache(self, rows: Sequence[Row], capacity: int) -> bool:
        """Make room for these sequences in the shared cache. Return False if that takes over half the free memory."""

        def get_max_bytes() -> int:
            return (self._device.free_bytes() + self._shared.nbytes) // 2

        row_count = choose_bucket(rows).row_count
        return self._shared.reserve(rows[0].kv, row_count, capacity, get_max_bytes)

    def _find_or_record_graph(self, rows: Sequence[Row]) -> GraphStep | None:
        """Return the graph for these sequences. If their bucket has none, count down to recording one."""
        if not (self._record and self._lean and self._have_similar_lengths(rows)):
            return None
        bucket = choose_bucket(rows)
        if bucket not in self._shared.graphs:
            self._steps_until_recording -= 1
            if self._steps_until_recording < 0:
                self._try_recording(rows)
        return self._shared.graphs.get(bucket)

    def _try_recording(self, rows: Sequence[Row]) -> None:
        """Record a graph for these sequences' bucket. A failure costs only the graph, and is logged."""
        self._steps_until_recording = _STEPS_BEFORE_RETRY
        try:
            for row in rows:
                row.kv.ensure_capacity(row.kv.length + checks.TRIAL_STEPS)
            if not self._is_lean_step_checked:  # Graphs are checked against the lean step, so check that first.
                self._drop_lean_step_if_wrong(rows[:1])
                self._is_lean_step_checked = True
            graph = self._record_graph(rows) if self._lean else None
            if graph:
                self._keep_if_right_and_faster(graph, rows)
                self._steps_until_recording = _STEPS_BEFORE_RECORDING
        except Exception as error:
            log.warning("Decoding without a CUDA graph, since that failed: %s.", first_line(error))
            self._shared.abandon()
            if not is_out_of_memory(error):
                self._recording_failures += 1
            if self._recording_failures == _MAX_RECORDING_FAILURES:
                self._record = None

    def _drop_lean_step_if_wrong(self, rows: Sequence[Row]) -> None:
        assert self._lean
        error = checks.measure_error(self._lean, self.plain_step, rows)
        if not self._is_tolerable(error):
            log.warning("Decoding with the plain step, since the lean one is %.1f%% off it.", 100 * error)
            self._lean = None
            self._can_use_lean = False
            self.method = "plain"

    def _keep_if_right_and_faster(self, graph: GraphStep, rows: Sequence[Row]) -> None:
        """Store the graph for its bucket, or None if it is slower. A wrong graph raises ArithmeticError."""
        assert self._lean
        error = checks.measure_error(graph, self._lean, rows)
        if not self._is_tolerable(error):
            raise ArithmeticError(f"its logits are {error:.1%} off the ungraphed step's")
        is_faster = checks.measure_seconds(graph, rows) < checks.measure_seconds(self._step_without_graph, rows)
        self._shared.graphs[choose_bucket(rows)] = graph if is_faster else None

    def _is_tolerable(self, error: float) -> bool:
        """Return whether rounding can explain this error. A NaN is not tolerable."""
        return error < checks.TOLERANCES[self._network.model.dtype]

    def _record_graph(self, rows: Sequence[Row]) -> GraphStep | None:
        """Move the sequences into the shared cache and record their graph. Return None if memory is short."""
        assert self._lean and self._record
        caches = [row.kv for row in rows]
        wanted_tokens = max(_choose_shared_capacity(kv) for kv in caches)
        if not self._reserve_shared_cache(rows, round_up_length(wanted_tokens)):
            return None
        bucket = choose_bucket(rows)
        self._shared.place(caches, bucket.row_count)
        recordings.destroy_graphs_if_unused(_MAX_UNUSED_GRAPHS)
        return GraphStep(self._lean, self._shared, bucket, self._record)


def _choose_shared_capacity(kv: KVCache) -> int:
    """Return how many tokens the shared cache should have room for, to record a graph for this sequence."""
    is_in_shared_cache = kv.row is not None
    if is_in_shared_cache:
        return kv.length + checks.TRIAL_STEPS
    # Its own buffers have room reserved for its answer. Keep that room, as growing the shared cache drops all graphs.
    return kv.capacity
