"""The app, with every model saying what the file named in SCRIPT holds. All else is the real engine."""

import os
from pathlib import Path

from vlmdemo.cli import main
from vlmdemo.engine.generate import Generation

usual = Generation.answer


def answer(self, sampler, began):
    text = Path(os.environ["SCRIPT"]).read_text(encoding="utf-8")
    prompter = self._model.network.prompter
    ids = iter([*prompter.tokens.encode(text), min(prompter.stop_ids - {None})])
    return usual(self, (lambda logits: next(ids)) if text else sampler, began)


if __name__ == "__main__":
    Generation.answer = answer
    raise SystemExit(main())
