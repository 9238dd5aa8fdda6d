"""From each sequence's token to its next logits, by the fastest step that is known to be right for the model."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from vlmdemo.core.errors import first_line
from vlmdemo.engine.local.decode import checks
from vlmdemo.engine.local.decode.batched import batched_step
from vlmdemo.engine.local.decode.graph import GraphStep, Recorder, bucket_of, length_bucket
from vlmdemo.engine.local.decode.lean import LeanStep, Row, why_not_lean
from vlmdemo.engine.local.device_errors import is_out_of_memory
from vlmdemo.engine.local.devices import Device
from vlmdemo.engine.local.reuse.kv import KVCache
from vlmdemo.engine.local.reuse.shared import SharedCache
from vlmdemo.families.network import Network

# With no idle moment to record a graph in, it is recorded after so many tokens: never before the first words.
_STEPS_BEFORE_RECORDING, _STEPS_BEFORE_RETRY = 32, 256
_MOST_FAILURES = 3

log = logging.getLogger(__name__)


class Decoder:
    def __init__(
        self, network: Network, shared: SharedCache, device: Device, new_recorder: Callable[[], Recorder] | None
    ) -> None:
        self._network, self._shared, self._device, self._new_recorder = network, shared, device, new_recorder
        if reason := why_not_lean(network):
            log.info("Decoding with the plain step, since %s.", reason)
        self.method = "plain" if reason else "lean"  # of the last step
        self._lean: LeanStep | None = None
        self._record: Recorder | None = None
        self._steps_to_recording, self._failures = _STEPS_BEFORE_RECORDING, 0

    def build_lean_step(self) -> None:
        """Build the lean step, which fuses the weights in place. The first token does so if nothing else has."""
        if self.method != "plain" and self._lean is None:
            with torch.inference_mode(False), torch.no_grad():  # the weights must stay ordinary tensors
                self._lean = LeanStep(self._network)

    def __call__(self, rows: Sequence[Row]) -> Tensor:
        self.build_lean_step()
        for row in rows:
            row.kv.ensure_capacity(row.kv.length + 1)
        graph = self._graph_for(rows) if self._new_recorder else None
        self.method = "graph" if graph else "lean" if self._lean else "plain"
        try:
            return (graph or self._ungraphed)(rows)
        except Exception:
            self._shared.abandon()  # a sequence may have been half moved
            raise

    def _ungraphed(self, rows: Sequence[Row]) -> Tensor:
        if self._lean and len(rows) > 1 and self._is_even(rows) and self._reserve(rows, bucket_of(rows)[1]):
            return batched_step(self._lean, self._shared, rows)
        return (self._lean or self.plain_step)(rows)

    def plain_step(self, rows: Sequence[Row]) -> Tensor:
        """Through transformers' own layers, one row after another."""
        network, states = self._network, []
        for kv, token, position in rows:
            ids, positions = (
                torch.tensor([token], device=network.model.device),
                torch.full((network.position_axes, 1), position),
            )
            length = kv.length
            try:
                states.append(network.forward(ids, torch.zeros(1, dtype=torch.bool), None, positions, kv))
            finally:
                kv.length = length
        return network.model.lm_head(torch.stack(states))

    @torch.inference_mode()
    def record_graph_for(self, kv: KVCache) -> None:
        """Record the graph that this sequence would use, if there is to be one."""
        if self._new_recorder and kv.length:
            self._steps_to_recording = 0
            self._graph_for([Row(kv, 0, kv.length)])
            self._steps_to_recording = max(self._steps_to_recording, _STEPS_BEFORE_RECORDING)

    @torch.inference_mode()
    def measure_errors(self) -> dict[str, float]:
        """How far each faster step is from the plain one, for three sequences of different lengths."""
        self.build_lean_step()
        rows = [Row(KVCache(len(self._network.language_model.layers), 64), 0, length) for length in (1, 5, 2)]
        for kv, _, length in rows:
            kv.reserve(length)
            for at in range(length):
                self.plain_step([Row(kv, 50 + length + at, at)])
                kv.length += 1
        steps: list[checks.Step] = [self._lean, self._ungraphed] if self._lean else []
        errors = {"lean": max(checks.measure_error(step, self.plain_step, rows) for step in steps)} if steps else {}
        if self._lean and self._new_recorder and (graph := self._recorded(rows)):
            errors["graph"] = checks.measure_error(graph, self.plain_step, rows)
        return errors

    def _is_even(self, rows: Sequence[Row]) -> bool:
        """One long sequence beside short ones is quicker if each attends on its own."""
        lengths = [row.kv.length for row in rows]
        return max(lengths) * len(rows) - sum(lengths) <= self._device.max_padding_tokens * len(rows)

    def _reserve(self, rows: Sequence[Row], capacity: int) -> bool:
        """The shared cache may take half of the free memory."""
        shared = self._shared
        return shared.reserve(
            rows[0].kv, bucket_of(rows)[0], capacity, lambda: (self._device.free_bytes() + shared.nbytes) // 2
        )

    def _graph_for(self, rows: Sequence[Row]) -> GraphStep | None:
        bucket, graphs = bucket_of(rows), self._shared.graphs
        if not (self._lean and self._is_even(rows)):
            return None
        if bucket not in graphs:
            self._steps_to_recording -= 1
            if self._steps_to_recording < 0:
                self._try_recording(rows)
        return graphs.get(bucket)

    def _try_recording(self, rows: Sequence[Row]) -> None:
        """A graph is kept if it is right and faster. Only a fault of the lean step's own costs the lean step."""
        assert self._lean
        lean, tolerance = self._lean, checks.TOLERANCES[self._network.model.dtype]
        self._steps_to_recording = _STEPS_BEFORE_RETRY
        try:
            for row in rows:
                row.kv.ensure_capacity(row.kv.length + 2)
            if (
                self._record is None
                and not (error := checks.measure_error(lean, self.plain_step, rows[:1])) < tolerance
            ):
                log.warning("Decoding with the plain step, since the lean one is %.1f%% off it.", 100 * error)
                self._lean, self.method = None, "plain"
            elif graph := self._recorded(rows):
                if not (error := checks.measure_error(graph, lean, rows)) < tolerance:
                    raise ArithmeticError(f"its logits are {error:.1%} off the ungraphed step's")
                faster = checks.measure_seconds(graph, rows) < checks.measure_seconds(self._ungraphed, rows)
                self._shared.graphs[bucket_of(rows)] = graph if faster else None
                self._steps_to_recording = _STEPS_BEFORE_RECORDING
        except Exception as failure:
            log.warning("Decoding without a CUDA graph, since that failed: %s.", first_line(failure))
            self._shared.abandon()
            self._failures += not is_out_of_memory(failure)
            if self._failures == _MOST_FAILURES:
                self._new_recorder = None

    def _recorded(self, rows: Sequence[Row]) -> GraphStep | None:
        """With room for the answers to come, so that it need not be recorded again."""
        assert self._lean and self._new_recorder
        shared, bucket, caches = self._shared, bucket_of(rows), [row.kv for row in rows]
        capacity = length_bucket(max(kv.capacity if kv.row is None else kv.length + 2 for kv in caches))
        if not self._reserve(rows, capacity):
            return None
        shared.place(caches, bucket[0])
        if not (self._record and shared.graphs):  # so that the memory of graphs that are gone is given back
            self._record = self._new_recorder()
        return GraphStep(self._lean, shared, bucket, self._record)
