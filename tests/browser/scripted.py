"""The app, with every model saying what the file named in SCRIPT holds. All else is the real engine."""

import os
import time
from pathlib import Path

from vlmdemo.cli import main
from vlmdemo.engine.local.generate import Generation

SLOWLY = "\f"  # at the end of a script: each answer begins a second late
usual = Generation.answer


def answer(self, sampler, began):
    text = Path(os.environ["SCRIPT"]).read_text(encoding="utf-8")
    time.sleep(1 if text.endswith(SLOWLY) else 0)
    text, prompter = text.removesuffix(SLOWLY), self._model.network.prompter
    ids = iter([*prompter.tokens.encode(text), min(prompter.stop_ids - {None})])
    return usual(self, (lambda logits: next(ids)) if text else sampler, began)


if __name__ == "__main__":
    Generation.answer = answer
    raise SystemExit(main())
