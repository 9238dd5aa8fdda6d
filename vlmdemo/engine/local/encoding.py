"""Runs an image or a video through the vision tower, a few crops or groups of frames at a step.

Each crop of each group of frames is one *tower input*. Decoding the file and preprocessing it happen on another
thread, one step ahead of the tower, so the device loop never waits for a file.
"""

from collections.abc import Iterator
from concurrent.futures import Future
from functools import partial
from hashlib import sha256
from typing import NamedTuple

import torch
from torch import Tensor

from vlmdemo.engine.answer import Progress
from vlmdemo.engine.background import run_in_thread
from vlmdemo.families.layout import Visual
from vlmdemo.families.network import Network
from vlmdemo.families.pixels import TowerInput

_MAX_BATCH_PIXEL_VALUES = 2**23  # This bounds one step's batch, so that large frames still go one at a time.
_MAX_REMEMBERED_BYTES = 2**26  # For the outputs that a `VisionTower` keeps, in case an input comes again.


class HashedInput(NamedTuple):
    """A tower input, with a digest of its pixels and their shape."""

    digest: bytes
    tensors: TowerInput


class VisionTower:
    """A model's vision tower, for one prompt. Identical crops and frames, such as blank paper, are encoded once."""

    def __init__(self, network: Network, batch_size: int) -> None:
        self.network = network
        self.batch_size = batch_size
        self._outputs: dict[bytes, Tensor] = {}  # By the input's digest, with the least recently used first.

    def __call__(self, batch: list[HashedInput]) -> list[Tensor]:
        """Return the tower's output for each input. Only those that it has not seen are computed."""
        new_inputs = {digest: tensors for digest, tensors in batch if digest not in self._outputs}
        if new_inputs:
            new_outputs = self.network.run_tower(list(new_inputs.values()))
            self._outputs.update(zip(new_inputs, new_outputs, strict=True))

        outputs = []
        for digest, _ in batch:
            output = self._outputs.pop(digest)
            self._outputs[digest] = output  # Inserting it again makes it the most recently used.
            outputs.append(output)
        self._forget_oldest_outputs()
        return outputs

    def _forget_oldest_outputs(self) -> None:
        """Keep the remembered outputs within their limit, but always keep the latest."""
        total_bytes = sum(output.nbytes for output in self._outputs.values())
        while total_bytes > _MAX_REMEMBERED_BYTES and len(self._outputs) > 1:
            oldest = next(iter(self._outputs))
            total_bytes -= self._outputs.pop(oldest).nbytes


class Encoding:
    """The state of one visual's encoding. Any sequence that wants the same visual may take its next step."""

    def __init__(self, visual: Visual, tower: VisionTower) -> None:
        self._visual = visual
        self._done_inputs = 0
        self._total_inputs = visual.layout.group_count * len(visual.layout.crops)
        self._unpooled_outputs: list[Tensor] = []  # Some families pool the outputs of several crops into tokens.
        self._feature_parts: list[Tensor] = []

        inputs = tower.network.pixels.preprocess(visual)  # It is lazy: reading from it does the work.
        self._read_next_batch = partial(_read_batch, inputs, tower.batch_size)
        self.next_batch: Future[list[HashedInput]] = run_in_thread(self._read_next_batch)

    @property
    def is_done(self) -> bool:
        return self._done_inputs == self._total_inputs

    @property
    def features(self) -> Tensor:
        """The result, [tokens, width], once the encoding is done."""
        return torch.cat(self._feature_parts)

    @property
    def progress(self) -> Progress:
        """The event that announces the next step."""
        layout = self._visual.layout
        detail = ""
        if layout.frames:
            done_groups = self._done_inputs // len(layout.crops)
            detail = f"frame {done_groups * layout.frames_per_group + 1} of {len(layout.frames)}"
        elif self._total_inputs > 1:
            detail = f"crop {self._done_inputs + 1} of {self._total_inputs}"
        fraction_done = self._done_inputs / self._total_inputs if self._total_inputs > 1 else None
        return Progress(f"Looking at {self._visual.media.name}", fraction_done, detail)

    def step(self, tower: VisionTower) -> None:
        """Encode `next_batch`, which must have been read by now, while another thread reads the batch after it."""
        batch = self.next_batch.result()
        assert batch, "the processor made fewer crops than the layout has"
        if self._done_inputs + len(batch) < self._total_inputs:
            self.next_batch = run_in_thread(self._read_next_batch)

        for hashed_input, output in zip(batch, tower(batch), strict=True):
            self._unpooled_outputs.append(output)
            features = tower.network.pool_tokens(self._unpooled_outputs, hashed_input.tensors)
            if features is not None:
                self._feature_parts.append(features)
                self._unpooled_outputs = []
        self._done_inputs += len(batch)

    def fail(self, error: Exception) -> None:
        """Make the next step raise this error too, for any other sequence, since a half-done step cannot be resumed."""
        self.next_batch = Future()
        self.next_batch.set_exception(error)


def _read_batch(inputs: Iterator[TowerInput], batch_size: int) -> list[HashedInput]:
    """Take and hash the next `batch_size` inputs, or fewer if they are large or run out."""
    batch = []
    for tensors in inputs:
        batch.append(HashedInput(_hash_input(tensors), tensors))
        values_with_one_more = (len(batch) + 1) * tensors["pixels"].numel()
        if len(batch) == batch_size or values_with_one_more > _MAX_BATCH_PIXEL_VALUES:
            break
    return batch


def _hash_input(tensors: TowerInput) -> bytes:
    pixels = tensors["pixels"].contiguous()
    grid = tensors["grid"].tolist() if "grid" in tensors else ()  # Flattened patches have their arrangement in this.
    digest = sha256(repr((pixels.shape, grid)).encode())
    digest.update(pixels.numpy().data)
    return digest.digest()
