import pytest

from vlmdemo.engine.local.decode.decoder import Decoder


@pytest.fixture
def batches(monkeypatch):
    """The rows of each decode step, with its method."""
    seen, step = [], Decoder.__call__
    monkeypatch.setattr(
        Decoder, "__call__", lambda self, rows: (step(self, rows), seen.append((len(rows), self.method)))[0]
    )
    return seen
