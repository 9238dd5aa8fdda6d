"""The app, with every model saying what the file named in SCRIPT holds. All else is the real engine."""

import os
import time
from pathlib import Path

import torch

from vlmdemo.cli import main
from vlmdemo.engine.local.sequence import Sequence
from vlmdemo.engine.moments.search import _Run

SLOWLY = "\f"  # at the end of a script: each answer begins a second late
HELD = "\v"  # the whole script: no answer begins until there is another
usual = Sequence.answer
usual_record = _Run._record


class Scripted:
    mask = None

    def __init__(self, ids):
        self.ids = ids

    def __call__(self, logits):
        return torch.tensor(self.ids[:1])

    def accept(self, token):
        del self.ids[0]


def read_script():
    return Path(os.environ["SCRIPT"]).read_text(encoding="utf-8")


def answer(self, sampler):
    while read_script() == HELD:
        time.sleep(0.05)
    text = read_script()
    time.sleep(1 if text.endswith(SLOWLY) else 0)
    text, prompter = text.removesuffix(SLOWLY), self._model.network.prompter
    ids = [*prompter.safe_tokenizer.encode(text), min(prompter.stop_ids - {None})]
    return usual(self, Scripted(ids) if text else sampler)


def record(self, index, source, reply):
    """With the script "search 4 7", a search gets a yes for the frames from 4 s to 7 s."""
    words = read_script().split()
    if words[:1] == ["search"]:
        is_hit = float(words[1]) <= self._to_seconds(index) < float(words[2])
        self._probabilities[index] = 0.9 if is_hit else 0.1
    else:
        usual_record(self, index, source, reply)


if __name__ == "__main__":
    _Run._record = record
    Sequence.answer = answer
    raise SystemExit(main())
