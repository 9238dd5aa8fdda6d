"""Keeps the vision tower's features for each image and video, so that a later request need not encode it again."""

from collections.abc import Generator, Hashable, Mapping
from concurrent.futures import Future
from weakref import WeakValueDictionary

from torch import Tensor

from vlmdemo.engine.answer import Progress
from vlmdemo.engine.local.device_errors import is_device_failure
from vlmdemo.engine.local.encoding import Encoding, VisionTower
from vlmdemo.families.layout import Visual

_EncodingSteps = Generator[Progress | Future, None, Tensor]  # Yields the steps of an encoding, and returns features.


class FeatureCache:
    """Features by `make_visual_key`. Sequences that want the same features at the same time share one encoding."""

    def __init__(self) -> None:
        self._features: dict[bytes, Tensor] = {}  # The least recently used come first.
        # An unfinished encoding lives only as long as a sequence is working on it, or it is `_interrupted`.
        self._in_progress = WeakValueDictionary[bytes, Encoding]()
        # The encoding that was last stopped, so that it can be resumed. Only one is kept: it holds a decoded picture.
        self._interrupted: Encoding | None = None
        # The features that batch cells (see task.py) added, each with the identity of its whole picture or clip.
        self._batch_sources: dict[bytes, Hashable] = {}

    @property
    def nbytes(self) -> int:
        all_features = list(self._features.values())  # A copy, since the UI reads this size from another thread.
        return sum(features.nbytes for features in all_features)

    def find_or_encode(self, key: bytes, tower: VisionTower, visual: Visual) -> _EncodingSteps:
        """Return a visual's features, [tokens, width]. If they are not cached, yield the steps of encoding it."""
        features = self._features.pop(key, None)
        if features is None:
            features = yield from self._encode(key, tower, visual)
        self._features[key] = features
        return features

    def start_batch_cell(self, source_by_key: Mapping[bytes, Hashable]) -> None:
        """Drop the features that a batch's earlier cells added, unless they are from the same files as this cell's.

        `source_by_key` has the key of each of this cell's visuals, with the identity of its whole picture or clip. So
        features of another region of the same file stay too. Features that were cached before the batch are not
        marked as the batch's, and are never dropped here.
        """
        for key, source in list(self._batch_sources.items()):
            if source not in source_by_key.values():
                self._features.pop(key, None)
                del self._batch_sources[key]
        for key, source in source_by_key.items():
            if key not in self._features:
                self._batch_sources[key] = source

    def trim(self, limit_bytes: int) -> None:
        """Drop the least recently used features until the rest are within the limit."""
        total_bytes = self.nbytes
        while self._features and total_bytes > limit_bytes:
            oldest = next(iter(self._features))
            total_bytes -= self._features.pop(oldest).nbytes
        if limit_bytes <= 0:
            self._interrupted = None

    def _encode(self, key: bytes, tower: VisionTower, visual: Visual) -> _EncodingSteps:
        """Join an encoding of the same content that is in progress, or else begin one."""
        while (joined := self._in_progress.get(key)) is not None:
            try:
                return (yield from self._run_to_end(key, joined, tower))
            except Exception as error:
                if is_device_failure(error):
                    raise
                # The failed encoding read another request's file. This request's copy may be sound, so try again.
        encoding = Encoding(visual, tower)
        self._in_progress[key] = encoding
        return (yield from self._run_to_end(key, encoding, tower))

    def _run_to_end(self, key: bytes, encoding: Encoding, tower: VisionTower) -> _EncodingSteps:
        """Take an encoding's remaining steps. At each yield, another sequence may take some of them."""
        if self._interrupted is encoding:
            self._interrupted = None
        try:
            while not encoding.is_done:
                yield encoding.progress
                while not encoding.next_batch.done():
                    yield encoding.next_batch
                if not encoding.is_done:
                    encoding.step(tower)
        except GeneratorExit:
            self._interrupted = encoding
            raise
        except Exception as error:
            encoding.fail(error)
            self._remove_in_progress(key, encoding)
            raise
        self._remove_in_progress(key, encoding)
        return encoding.features

    def _remove_in_progress(self, key: bytes, encoding: Encoding) -> None:
        if self._in_progress.get(key) is encoding:  # After a failure, another may have taken its place.
            del self._in_progress[key]
