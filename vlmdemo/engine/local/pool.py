"""The loaded models. They stay while they fit, and the least recently used leaves first.

Only the device's loop changes the pool, and a model that has users is never unloaded.
"""

from collections.abc import Callable, Generator, Hashable
from concurrent.futures import Future
from functools import partial
from typing import Any

from vlmdemo.core.errors import UserError
from vlmdemo.core.units import show_bytes
from vlmdemo.engine.answer import Progress
from vlmdemo.engine.background import run_with_progress
from vlmdemo.engine.checkpoints import Checkpoint, short_name
from vlmdemo.engine.local.devices import Device
from vlmdemo.engine.local.loading import LoadedModel, load
from vlmdemo.engine.local.sizes import add_working_room, choose_precision, estimate_weights_bytes


class Pool:
    def __init__(self, device: Device, limit_gb: float | None, cache_gb: float | None = None) -> None:
        self.device = device
        self._limit = limit_gb * 1e9 if limit_gb else float("inf")
        self.cache_limit_bytes = int(
            min(device.largest_card_bytes(), self._limit) / 10 if cache_gb is None else cache_gb * 1e9
        )
        # No other program is likely to want a GPU's free memory, so there the latest conversation may pass the limit.
        self.spares_latest = device.kind == "cuda" and cache_gb is None
        self.models: tuple[LoadedModel, ...] = ()  # least recently used first; replaced whole, so safe to read
        self._stopped_load: Future[LoadedModel] | None = None  # its thread goes on until its next report

    def count_loaded_bytes(self) -> int:
        return sum(model.weights_bytes for model in self.models)

    def count_cached_bytes(self) -> int:
        return sum(model.caches.nbytes for model in self.models)

    def measure_available_bytes(self) -> int:
        """What there would be room for with nothing loaded."""
        return min(
            self.device.free_bytes() + self.count_loaded_bytes() + self.count_cached_bytes(), self.device.total_bytes()
        )

    def measure_capacity_bytes(self) -> int:
        """For weights."""
        return int(min(self.measure_available_bytes(), self._limit))

    def key(self, checkpoint: Checkpoint, four_bit: bool) -> Hashable:
        return _weights(checkpoint), choose_precision(checkpoint, self.device, four_bit), checkpoint.revision

    def estimate_weights_bytes(self, checkpoint: Checkpoint, four_bit: bool) -> int:
        return estimate_weights_bytes(checkpoint, self.device, four_bit)

    def can_fit(self, checkpoint: Checkpoint, four_bit: bool) -> bool:
        loaded = self.find(checkpoint, four_bit) is not None
        return loaded or self._needed(checkpoint, four_bit) <= self.measure_capacity_bytes()

    def can_fit_beside_others(self, checkpoint: Checkpoint, four_bit: bool) -> bool:
        return self.find(checkpoint, four_bit) is not None or not self._is_crowded_out(checkpoint, four_bit)

    def check_fits(self, checkpoint: Checkpoint, four_bit: bool) -> None:
        if self.can_fit(checkpoint, four_bit):
            return
        ways = "Choose a smaller model, or close other programs."
        if self._limit <= self.measure_available_bytes():
            ways = "Choose a smaller model, or raise VLMDEMO_MEMORY_GB."
        if self.can_fit(checkpoint, True):
            ways = f"Switch on 4-bit (--4bit), which needs {show_bytes(self._needed(checkpoint, True))}."
        raise UserError(
            f"{checkpoint.id} needs about {show_bytes(self._needed(checkpoint, four_bit))} of memory to run, and "
            f"{show_bytes(self.measure_capacity_bytes())} is available on this {self.device.name}. {ways}"
        )

    def find(self, checkpoint: Checkpoint, four_bit: bool) -> LoadedModel | None:
        precision = choose_precision(checkpoint, self.device, four_bit)
        same = (model for model in self.models if _weights(model.checkpoint) == _weights(checkpoint))
        # ZeroGPU can load nothing after its start.
        current = (model for model in same if self.device.zero_gpu or model.checkpoint.revision == checkpoint.revision)
        return next((model for model in current if model.precision == precision), None)

    def get(self, checkpoint: Checkpoint, four_bit: bool) -> Generator[Any, None, LoadedModel]:
        model = self.find(checkpoint, four_bit)
        if model is None:
            first = Progress(f"Loading {short_name(checkpoint.id)}")
            while not self.release_stopped_load():  # one load at a time, and its memory may be needed
                yield first
                if self._stopped_load:
                    yield self._stopped_load
            self._unload_outdated(checkpoint)
            self.check_fits(checkpoint, four_bit)
            self._unload_while(lambda: self._is_crowded_out(checkpoint, four_bit))
            self.trim_caches(max(self._spare(checkpoint, four_bit), 0))
            work = partial(load, checkpoint, self.device, four_bit)
            try:
                model = yield from run_with_progress(work, first, on_device=True, on_abandon=self._keep_stopped_load)
            finally:
                self.device.release_memory()  # converting weights leaves much behind
        self.models = (*(other for other in self.models if other is not model), model)
        return model

    def release_stopped_load(self) -> bool:
        """Give back the memory of a stopped load once its thread has ended. Return whether none is left."""
        if self._stopped_load and self._stopped_load.done():
            self._stopped_load = None
            self.device.release_memory()
        return self._stopped_load is None

    def _keep_stopped_load(self, future: Future[LoadedModel]) -> None:
        self._stopped_load = future

    def load_now(self, checkpoint: Checkpoint, four_bit: bool) -> None:
        """Load on this very thread, beside all the others."""
        if self.find(checkpoint, four_bit) is None:
            self.models = (*self.models, load(checkpoint, self.device, four_bit, lambda progress: None))

    def keep_last(self, count: int) -> None:
        """Unload all but the most recently used."""
        self._unload_while(lambda: len(self.models) > count)
        self.device.release_memory()

    def trim_caches(self, limit: int, spare_latest: bool = False) -> None:
        """The most recently used model has the first claim."""
        for model in reversed(self.models):
            model.caches.trim(limit, spare_latest and model is self.models[-1])
            limit = max(limit - model.caches.kept_bytes, 0)

    def free_up(self, needed: int, user: LoadedModel) -> int:
        """Caches go first, and then idle models. Returns the bytes that are free beyond those needed."""
        self.models = (*(other for other in self.models if other is not user), user)
        if (lacking := needed - self.device.free_bytes()) > 0:
            self.trim_caches(max(sum(model.caches.kept_bytes for model in self.models) - lacking, 0), spare_latest=True)
            self._unload_while(lambda: not self.device.zero_gpu and self.device.free_bytes() < needed)
            lacking = needed - self.device.free_bytes()
        return max(-lacking, 0)

    def _unload_while(self, crowded: Callable[[], bool]) -> None:
        while (idle := [at for at, model in enumerate(self.models) if not model.users]) and crowded():
            self.models = self.models[: idle[0]] + self.models[idle[0] + 1 :]
            self.device.release_memory()

    def _unload_outdated(self, checkpoint: Checkpoint) -> None:
        """A fine-tune may have been saved again to the same folder."""
        weights, revision, count = _weights(checkpoint), checkpoint.revision, len(self.models)
        self.models = tuple(
            m for m in self.models if m.users or _weights(m.checkpoint) != weights or m.checkpoint.revision == revision
        )
        if len(self.models) < count:
            self.device.release_memory()

    def _is_crowded_out(self, checkpoint: Checkpoint, four_bit: bool) -> bool:
        """A model spread over several GPUs decodes slowly, so it is better to unload an idle one."""
        spread = self.device.unloading_avoids_split(self._needed(checkpoint, four_bit))
        return spread or self._spare(checkpoint, four_bit) < 0

    def _spare(self, checkpoint: Checkpoint, four_bit: bool) -> int:
        room = min(self.measure_available_bytes() - self.device.fragmented_bytes(), self._limit)
        return int(room) - self.count_loaded_bytes() - self._needed(checkpoint, four_bit)

    def _needed(self, checkpoint: Checkpoint, four_bit: bool) -> int:
        return add_working_room(self.estimate_weights_bytes(checkpoint, four_bit))


def _weights(checkpoint: Checkpoint) -> tuple[object, ...]:
    return checkpoint.folder, checkpoint.adapter, checkpoint.server
