"""Downloads the tokenizer of a served model, with which the server's token count is checked exactly.

An answer can do without it. So each model's is tried once, whoever asks, and is waited for only briefly.
"""

import threading
import time
from collections.abc import Generator
from concurrent.futures import Future, wait
from functools import partial
from typing import NamedTuple

from vlmdemo.engine.answer import Progress
from vlmdemo.engine.background import POLL_S, run_in_thread
from vlmdemo.engine.checkpoints import Checkpoint, resolve, short_name
from vlmdemo.engine.downloads import download

_MAX_WAIT_S = 15  # A slower download goes on, for the sake of later answers.


class _Attempt(NamedTuple):
    outcome: Future[None]
    deadline: float  # When answers stop waiting for it, on the monotonic clock.


class TokenizerDownloads:
    """The attempts so far. Any thread may use it."""

    def __init__(self) -> None:
        self._attempts: dict[str, _Attempt] = {}  # By the model's id.
        self._lock = threading.Lock()

    def add_tokenizer(self, checkpoint: Checkpoint) -> Generator[Progress, None, Checkpoint]:
        """Return the checkpoint, with its tokenizer if that can be had."""
        if checkpoint.has_tokenizer or not checkpoint.family.writes_prompt:
            return checkpoint
        with self._lock:
            if checkpoint.id not in self._attempts:
                outcome = run_in_thread(partial(_download_tokenizer, checkpoint), daemon=True)
                self._attempts[checkpoint.id] = _Attempt(outcome, time.monotonic() + _MAX_WAIT_S)
            outcome, deadline = self._attempts[checkpoint.id]
        while not outcome.done() and time.monotonic() < deadline:
            yield Progress(f"Downloading the tokenizer of {short_name(checkpoint.repo.id)}")
            wait([outcome], POLL_S)
        has_succeeded = outcome.done() and outcome.exception() is None
        return resolve(checkpoint.id) if has_succeeded else checkpoint


def _download_tokenizer(checkpoint: Checkpoint) -> None:
    for _progress in download(checkpoint, weights=False):
        pass
