"""From one token to the next one's logits, by the fastest step that is known to be right for the model."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from vlmdemo.engine.local.decode.graph import GraphStep, Recorder
from vlmdemo.engine.local.decode.lean import LeanStep, why_not_lean
from vlmdemo.engine.local.reuse.kv import KVCache
from vlmdemo.errors import first_line
from vlmdemo.families.network import Network

# With no idle moment to record a graph in, it is recorded after so many tokens: never before the first words.
_STEPS_BEFORE_RECORDING = 32

# How far a step's logits may be from the plain step's, relative to their size.
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.08, torch.float16: 0.08}

log = logging.getLogger(__name__)


class Decoder:
    def __init__(self, network: Network, kv: KVCache, record: Recorder | None) -> None:
        self._network, self._kv = network, kv
        if reason := why_not_lean(network):
            log.info("Decoding with the plain step, since %s.", reason)
        self._wants_lean, self._record = not reason, record
        self._lean: LeanStep | None = None
        self._graph: GraphStep | None = None
        self._unrecorded_steps = 0

    def prepare(self) -> None:
        """Build the lean step, which fuses the weights in place. The first token does so if nothing else has."""
        if self._wants_lean and self._lean is None:
            with torch.inference_mode(False), torch.no_grad():  # the weights must stay ordinary tensors
                self._lean = LeanStep(self._network)

    @property
    def method(self) -> str:
        if self._graph and self._graph.is_current:
            return "graph"
        return "lean" if self._wants_lean else "plain"

    def __call__(self, token: int, position: int) -> Tensor:
        """Extends the cache by `token`. A text token has the same position on every axis."""
        self.prepare()
        kv = self._kv
        if kv.length == kv.capacity:
            kv.reserve(kv.length + 1)
        if self._unrecorded_steps >= _STEPS_BEFORE_RECORDING:
            self.warm()
        if self._graph and self._graph.is_current:
            return self._graph(token, position)
        if self._lean is None:
            return self.plain(token, position)
        self._unrecorded_steps += 1
        return self._lean_step(token, position)

    def _lean_step(self, token: int, position: int) -> Tensor:
        assert self._lean is not None
        kv = self._kv
        ids, slot = torch.tensor([[token], [kv.length]], device=self._network.model.device)
        kv.length += 1
        return self._lean(ids, slot, self._lean.rotations(position), kv.buffers, kv.length)

    def plain(self, token: int, position: int) -> Tensor:
        """Through transformers' own layers."""
        network = self._network
        ids, positions = torch.tensor([token], device=network.model.device), torch.full((network.axes, 1), position)
        return network.model.lm_head(network.forward(ids, torch.zeros(1, dtype=torch.bool), None, positions, self._kv))

    @torch.inference_mode()
    def warm(self) -> None:
        """Record a graph for the cache as it stands, if there is to be one. The cache's tokens stay as they are."""
        if not (self._record and self._lean and self._kv.length) or self.method == "graph":
            return
        self._graph, self._unrecorded_steps = None, 0
        self._kv.reserve(self._kv.length + 2)
        try:
            graph = GraphStep(self._lean, self._kv, self._record)
            if not (error := self._error(graph)) < TOLERANCES[self._network.model.dtype]:
                raise ArithmeticError(f"its logits are {error:.1%} off the plain step's")
            self._graph = graph
        except Exception as error:
            log.warning("Decoding with the plain step, since the CUDA graph failed: %s.", first_line(error))
            self._lean, self._wants_lean = None, False

    @torch.inference_mode()
    def errors(self) -> dict[str, float]:
        """How far each faster step that is in use is from the plain one, on a cache that must hold something."""
        self.prepare()
        self._kv.reserve(self._kv.length + 2)
        errors = {"lean": self._error(self._lean_step)} if self._lean else {}
        self.warm()
        return errors | ({"graph": self._error(self._graph)} if self._graph else {})

    def _error(self, step: Callable[[int, int], Tensor]) -> float:
        expected, got = self._trial(self.plain), self._trial(step)
        return float((got - expected).norm() / expected.norm())

    def _trial(self, step: Callable[[int, int], Tensor]) -> Tensor:
        """Two steps, so that the second must read what the first wrote."""
        length = self._kv.length
        for buffer in self._kv.buffers:
            buffer[:, :, length : length + 2] = 0
        try:
            return torch.stack([step(100 + at, length + at) for at in range(2)]).float()
        finally:
            self._kv.length = length
