"""The pool of loaded models. They stay loaded while they fit, and the least recently used is unloaded first.

Only one thread changes the pool: the device loop's, or on ZeroGPU the one that loads the models or runs the jobs. A
model that a job is using is never unloaded.

The pool knows three amounts of memory. *Free* is what the device has unused now. *Available* is what would be free if
the pool held nothing. *Capacity* is the part of that which weights may take, under the user's memory limit. A model's
caches lie on the cards that hold its weights, so for a job only the memory of those cards counts.
"""

import math
from collections.abc import Callable, Generator
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from vlmdemo.core.errors import UserError
from vlmdemo.core.units import format_bytes
from vlmdemo.engine.answer import Progress
from vlmdemo.engine.background import run_with_progress
from vlmdemo.engine.checkpoints import Checkpoint, short_name
from vlmdemo.engine.local.devices import Device
from vlmdemo.engine.local.loading import LoadedModel, load
from vlmdemo.engine.local.sizes import add_working_room, choose_precision, estimate_weights_bytes

_BYTES_PER_GB = 1e9
_MEMORY_TO_CACHE_RATIO = 10  # Unless the user sets a limit, the caches may keep a tenth of the memory.


class ModelKey(NamedTuple):
    """Identifies one set of loaded weights."""

    location: tuple[object, ...]
    precision: str
    revision: str | None


class Pool:
    """Loads and unloads models, and keeps their caches within one shared limit."""

    def __init__(self, device: Device, weights_limit_gb: float | None, cache_gb: float | None = None) -> None:
        self.device = device
        self._weights_limit_bytes = weights_limit_gb * _BYTES_PER_GB if weights_limit_gb else math.inf

        # What all the models' caches together may keep for reuse.
        if cache_gb is None:
            memory_bytes = min(device.largest_card_bytes(), self._weights_limit_bytes)
            self.cache_limit_bytes = int(memory_bytes / _MEMORY_TO_CACHE_RATIO)
        else:
            self.cache_limit_bytes = int(cache_gb * _BYTES_PER_GB)
        # No other program is likely to want a GPU's free memory, so there the latest conversation may exceed the limit.
        self.exempts_latest_conversation = device.kind == "cuda" and cache_gb is None

        # The least recently used comes first. The tuple is replaced whole, so other threads can safely read it.
        self.models: tuple[LoadedModel, ...] = ()
        # A load whose job was stopped. Its thread runs on, and holds memory, until it next reports its progress.
        self._stopped_load: Future[LoadedModel] | None = None

    # How much memory there is

    def count_loaded_bytes(self) -> int:
        """Return the size of all the loaded weights."""
        return sum(model.weights_bytes for model in self.models)

    def count_cached_bytes(self) -> int:
        """Return the size of all the models' caches, including the KV caches of running sequences."""
        return sum(model.caches.nbytes for model in self.models)

    def measure_available_bytes(self, cards: Device | None = None) -> int:
        """Return the memory that would be free if the pool held nothing: on these cards, or on the whole device."""
        cards = cards or self.device
        held_bytes = sum(measure_share(model.device, cards) * _count_held_bytes(model) for model in self.models)
        return min(cards.free_bytes() + int(held_bytes), cards.total_bytes())

    def measure_capacity_bytes(self) -> int:
        """Return the memory that weights may take in all."""
        return int(min(self.measure_available_bytes(), self._weights_limit_bytes))

    def locate(self, key: ModelKey, weights_bytes: int) -> Device:
        """Return the cards that hold a model, or that it would be loaded onto now."""
        model = self._find_by_key(key)
        if model is not None:
            return model.device
        if len(self.device.gpus) < 2:
            return self.device
        needed_bytes = add_working_room(weights_bytes)
        cards = [self.device.narrow_to([gpu]) for gpu in self.device.gpus]
        # A card that has room now comes first, and then one that would have room once idle models are unloaded.
        for measure in (Device.free_bytes, self.measure_available_bytes):
            emptiest = max(cards, key=measure)
            if measure(emptiest) >= needed_bytes:
                return emptiest
        return self.device

    # Whether a model fits

    def estimate_weights_bytes(self, checkpoint: Checkpoint, four_bit: bool) -> int:
        return estimate_weights_bytes(checkpoint, self.device, four_bit)

    def can_fit(self, checkpoint: Checkpoint, four_bit: bool) -> bool:
        """Return whether the model is loaded, or would fit if all others were unloaded."""
        if self.find(checkpoint, four_bit) is not None:
            return True
        return self._estimate_needed_bytes(checkpoint, four_bit) <= self.measure_capacity_bytes()

    def can_fit_beside_others(self, checkpoint: Checkpoint, four_bit: bool) -> bool:
        """Return whether the model is loaded, or could be loaded without unloading another."""
        if self.find(checkpoint, four_bit) is not None:
            return True
        return not self._is_crowded_out(checkpoint, four_bit)

    def check_fits(self, checkpoint: Checkpoint, four_bit: bool) -> None:
        """Raise a UserError, with advice, if the model would not fit even alone."""
        if self.can_fit(checkpoint, four_bit):
            return
        if self.can_fit(checkpoint, four_bit=True):
            four_bit_bytes = self._estimate_needed_bytes(checkpoint, four_bit=True)
            advice = f"Switch on 4-bit (--4bit), which needs {format_bytes(four_bit_bytes)}."
        elif self._weights_limit_bytes <= self.measure_available_bytes():
            advice = "Choose a smaller model, or raise VLMDEMO_MEMORY_GB."
        else:
            advice = "Choose a smaller model, or close other programs."
        needed_bytes = self._estimate_needed_bytes(checkpoint, four_bit)
        raise UserError(
            f"{checkpoint.id} needs about {format_bytes(needed_bytes)} of memory to run, and "
            f"{format_bytes(self.measure_capacity_bytes())} is available on this {self.device.name}. {advice}"
        )

    def _estimate_needed_bytes(self, checkpoint: Checkpoint, four_bit: bool) -> int:
        return add_working_room(self.estimate_weights_bytes(checkpoint, four_bit))

    def _is_crowded_out(self, checkpoint: Checkpoint, four_bit: bool) -> bool:
        """Return whether the loaded models leave too little room for this one."""
        # A model that is spread over several GPUs decodes slowly, so it is better to unload an idle one.
        if self.device.unloading_avoids_split(self._estimate_needed_bytes(checkpoint, four_bit)):
            return True
        return self._estimate_spare_bytes(checkpoint, four_bit) < 0

    def _estimate_spare_bytes(self, checkpoint: Checkpoint, four_bit: bool) -> int:
        """Return the memory that would be left for caches if this model were added. It is negative if it lacks room."""
        usable_bytes = self.measure_available_bytes() - self.device.fragmented_bytes()
        room_bytes = int(min(usable_bytes, self._weights_limit_bytes))
        return room_bytes - self.count_loaded_bytes() - self._estimate_needed_bytes(checkpoint, four_bit)

    # Finding and loading

    def make_key(self, checkpoint: Checkpoint, four_bit: bool) -> ModelKey:
        precision = choose_precision(checkpoint, self.device, four_bit)
        return ModelKey(_locate_weights(checkpoint), precision, checkpoint.revision)

    def find(self, checkpoint: Checkpoint, four_bit: bool) -> LoadedModel | None:
        """Return the model if it is loaded, in this precision and at this revision."""
        return self._find_by_key(self.make_key(checkpoint, four_bit))

    def _find_by_key(self, key: ModelKey) -> LoadedModel | None:
        for model in self.models:
            if _locate_weights(model.checkpoint) != key.location or model.precision != key.precision:
                continue
            # ZeroGPU can load nothing after its start, so there an older revision has to do.
            if self.device.zero_gpu or model.checkpoint.revision == key.revision:
                return model
        return None

    def find_or_load(self, checkpoint: Checkpoint, four_bit: bool) -> Generator[Any, None, LoadedModel]:
        """Return the model, and mark it as the most recently used. If it must be loaded, yield that work's steps."""
        model = self.find(checkpoint, four_bit)
        if model is None:
            model = yield from self._load_in_background(checkpoint, four_bit)
        self._mark_most_recent(model)
        return model

    def load_now(self, checkpoint: Checkpoint, four_bit: bool) -> None:
        """Load a model on the caller's thread, without unloading any other. ZeroGPU does this at its start."""
        if self.find(checkpoint, four_bit) is None:
            model = load(checkpoint, self.device, four_bit, lambda progress: None)
            self.models = (*self.models, model)

    def release_stopped_load(self) -> bool:
        """Give back the memory of a stopped load if its thread has ended. Return whether no stopped load is left."""
        if self._stopped_load is not None and self._stopped_load.done():
            self._stopped_load = None
            self.device.release_memory()
        return self._stopped_load is None

    def _load_in_background(self, checkpoint: Checkpoint, four_bit: bool) -> Generator[Any, None, LoadedModel]:
        """Make room for a model and load it on another thread, yielding progress and the futures to wait for."""
        progress = Progress(f"Loading {short_name(checkpoint.id)}")
        # Only one model loads at a time, and the stopped load's memory may be needed.
        while not self.release_stopped_load():
            yield progress
            if self._stopped_load is not None:
                yield self._stopped_load

        self._unload_other_revisions(checkpoint)
        self.check_fits(checkpoint, four_bit)
        self._unload_idle_while(lambda: self._is_crowded_out(checkpoint, four_bit))
        spare_bytes = self._estimate_spare_bytes(checkpoint, four_bit)
        self.trim_caches(max(spare_bytes, 0))

        work = partial(load, checkpoint, self.device, four_bit)
        try:
            return (
                yield from run_with_progress(work, progress, on_device=True, on_abandon=self._remember_stopped_load)
            )
        finally:
            self.device.release_memory()  # Converting the weights leaves much garbage behind.

    def _remember_stopped_load(self, future: Future[LoadedModel]) -> None:
        self._stopped_load = future

    def _mark_most_recent(self, model: LoadedModel) -> None:
        others = [other for other in self.models if other is not model]
        self.models = (*others, model)

    # Freeing memory. These methods never hold a model to unload in a variable, which would keep it from being freed.

    def keep_most_recent(self, count: int) -> None:
        """Unload idle models until only the `count` most recently used are left."""
        self._unload_idle_while(lambda: len(self.models) > count)
        self.device.release_memory()

    def trim_caches(self, limit_bytes: int, exempt_latest: bool = False, cards: Device | None = None) -> None:
        """Trim what the models keep for reuse to one limit, on which the most recently used has the first claim.

        With `exempt_latest`, that model's latest conversation stays whole. With `cards`, other cards are left alone.
        """
        for model in reversed(self._list_models_on(cards)):
            is_most_recent = model is self.models[-1]
            model.caches.trim(limit_bytes, exempt_latest=exempt_latest and is_most_recent)
            limit_bytes = max(limit_bytes - model.caches.evictable_bytes, 0)

    def free_up(self, count_needed_bytes: Callable[[], int], model_in_use: LoadedModel) -> int:
        """Drop caches, and then idle models, until the model's cards have the needed bytes free. Return any surplus.

        The need is counted again after each measure, since dropping a cache can change what a job takes over.
        """
        self._mark_most_recent(model_in_use)
        cards = model_in_use.device

        def count_missing_bytes() -> int:
            return count_needed_bytes() - cards.free_bytes()

        missing_bytes = count_missing_bytes()
        if missing_bytes <= 0:
            return -missing_bytes

        evictable_bytes = sum(model.caches.evictable_bytes for model in self._list_models_on(cards))
        self.trim_caches(max(evictable_bytes - missing_bytes, 0), exempt_latest=True, cards=cards)
        if count_missing_bytes() > 0:
            model_in_use.caches.release_shared_cache()  # Once the job runs, this could no longer be given up.
        if not self.device.zero_gpu:  # ZeroGPU could not load a model again.
            self._unload_idle_while(lambda: count_missing_bytes() > 0, cards)
        return max(-count_missing_bytes(), 0)

    def _list_models_on(self, cards: Device | None) -> list[LoadedModel]:
        return [model for model in self.models if model.device.shares_memory_with(cards or self.device)]

    def _unload_idle_while(self, is_crowded: Callable[[], bool], cards: Device | None = None) -> None:
        """Unload the cards' idle models, least recently used first, for as long as `is_crowded()` holds."""
        while True:
            idle_indexes = [self.models.index(model) for model in self._list_models_on(cards) if model.is_idle]
            if not idle_indexes or not is_crowded():
                return
            oldest = idle_indexes[0]
            self.models = self.models[:oldest] + self.models[oldest + 1 :]
            self.device.release_memory()

    def _unload_other_revisions(self, checkpoint: Checkpoint) -> None:
        """Unload idle models that came from the same folder at another revision, as when a fine-tune is saved again."""

        def is_outdated(model: LoadedModel) -> bool:
            is_same_location = _locate_weights(model.checkpoint) == _locate_weights(checkpoint)
            return model.is_idle and is_same_location and model.checkpoint.revision != checkpoint.revision

        count_before = len(self.models)
        self.models = tuple(model for model in self.models if not is_outdated(model))
        if len(self.models) < count_before:
            self.device.release_memory()


def measure_share(holder: Device, cards: Device) -> float:
    """Return the share of a model's memory that is on `cards`, taking it to be spread evenly over its `holder`."""
    if not holder.gpus:
        return 1.0
    return len(set(holder.gpus) & set(cards.gpus)) / len(holder.gpus)


def _count_held_bytes(model: LoadedModel) -> int:
    return model.weights_bytes + model.caches.nbytes


def _locate_weights(checkpoint: Checkpoint) -> tuple[object, ...]:
    """Return where a checkpoint's weights come from. It is the same for two names of one model."""
    return checkpoint.folder, checkpoint.adapter, checkpoint.server
