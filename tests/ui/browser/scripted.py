"""The app, with every model saying what the file named in SCRIPT holds. All else is the real engine."""

import os
import time
from pathlib import Path

import torch

from vlmdemo.cli import main
from vlmdemo.engine.local.sequence import Sequence

SLOWLY = "\f"  # at the end of a script: each answer begins a second late
usual = Sequence.answer


class Scripted:
    mask = None

    def __init__(self, ids):
        self.ids = ids

    def __call__(self, logits):
        return torch.tensor(self.ids[:1])

    def accept(self, token):
        del self.ids[0]


def answer(self, sampler):
    text = Path(os.environ["SCRIPT"]).read_text(encoding="utf-8")
    time.sleep(1 if text.endswith(SLOWLY) else 0)
    text, prompter = text.removesuffix(SLOWLY), self._model.network.prompter
    ids = [*prompter.safe_tokenizer.encode(text), min(prompter.stop_ids - {None})]
    return usual(self, Scripted(ids) if text else sampler)


if __name__ == "__main__":
    Sequence.answer = answer
    raise SystemExit(main())
