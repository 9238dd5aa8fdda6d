"""Vision features by content and settings, encoded step by step."""

from collections.abc import Generator, Hashable
from concurrent.futures import Future
from weakref import WeakValueDictionary

from torch import Tensor

from vlmdemo.engine.answer import Progress
from vlmdemo.engine.local.device_errors import is_device_failure
from vlmdemo.engine.local.encoding import Encoding, VisionTower
from vlmdemo.families.layout import Visual


class FeatureCache:
    def __init__(self) -> None:
        self._done: dict[bytes, Tensor] = {}  # least recently used first
        self._under_way = WeakValueDictionary[bytes, Encoding]()
        # The encoding that was last interrupted, to go on from there. Only one, as it holds a decoded picture.
        self._paused: Encoding | None = None
        self._batch_keys: dict[bytes, Hashable] = {}  # each with the picture or clip that it is of

    @property
    def nbytes(self) -> int:
        return sum(features.nbytes for features in list(self._done.values()))  # the page asks from another thread

    def get(self, key: bytes, tower: VisionTower, visual: Visual) -> Generator[Progress | Future, None, Tensor]:
        features = self._done.pop(key, None)
        if features is None:
            features = yield from self._encode(key, tower, visual)
        self._done[key] = features
        return features

    def hold_only(self, keys: dict[bytes, Hashable]) -> None:
        """Drop earlier batch cells' features unless they are of this cell's input, or of a region of it."""
        for key in [key for key, whole in self._batch_keys.items() if whole not in keys.values()]:
            self._done.pop(key, None)
            del self._batch_keys[key]
        self._batch_keys |= {key: whole for key, whole in keys.items() if key not in self._done}

    def trim(self, limit: int) -> None:
        held = self.nbytes
        while self._done and held > limit:
            held -= self._done.pop(next(iter(self._done))).nbytes
        if limit <= 0:
            self._paused = None

    def _encode(self, key: bytes, tower: VisionTower, visual: Visual) -> Generator[Progress | Future, None, Tensor]:
        """Join an encoding of the same content that is under way, or else begin one."""
        while shared := self._under_way.get(key):
            try:
                return (yield from self._finish(key, shared, tower))
            except Exception as error:  # it reads another request's file, and this one's copy may be sound
                if is_device_failure(error):
                    raise
        encoding = self._under_way[key] = Encoding(visual, tower)
        return (yield from self._finish(key, encoding, tower))

    def _finish(self, key: bytes, encoding: Encoding, tower: VisionTower) -> Generator[Progress | Future, None, Tensor]:
        if self._paused is encoding:
            self._paused = None
        try:
            while not encoding.is_done:
                yield encoding.progress
                while not encoding.reading.done():
                    yield encoding.reading
                if not encoding.is_done:
                    encoding.step(tower)
        except GeneratorExit:
            self._paused = encoding
            raise
        except Exception as error:
            encoding.fail(error)
            self._forget(key, encoding)
            raise
        self._forget(key, encoding)
        return encoding.features

    def _forget(self, key: bytes, encoding: Encoding) -> None:
        if self._under_way.get(key) is encoding:  # after a failure, another may have taken its place
            del self._under_way[key]
