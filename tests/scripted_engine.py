"""An engine with no model, for tests of what is done with answers."""

import re
from contextlib import contextmanager

from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.engine.answer import Finished, Progress, Started, Token
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.defaults import choose_seed, fill_defaults
from vlmdemo.engine.local.devices import Device
from vlmdemo.engine.reading_budget import ChosenBudget
from vlmdemo.engine.repetition import stop_at_repetition

QWEN, THINKING = "Qwen/Qwen3-VL-2B-Instruct", "Qwen/Qwen3-VL-2B-Thinking"
MOLMO, ISAAC = "allenai/Molmo2-4B", "PerceptronAI/Isaac-0.2-1B"


class ScriptedEngine:
    """Every model says `text`, a word to a token, but for those in `failing`. `requests` has all that were asked."""

    device, max_concurrent_requests = Device("cpu"), 1

    def __init__(self, text="A cat.", failing=()):
        self.text, self.failing, self.requests = text, failing, []
        self.fails_after = None  # so many tokens, as a server that drops the connection

    def answer(self, request):
        return stop_at_repetition(self._events(request))

    @contextmanager
    def answer_together(self, requests, starts=()):
        yield list(map(self.answer, requests))

    def is_loaded(self, model, four_bit):
        return True

    def choose_budget(self, request, checkpoint):
        return ChosenBudget(request.options.budget)

    def _events(self, request):
        self.requests.append(request)
        yield Progress(f"Loading {request.model}")
        if request.model in self.failing:
            raise UserError(f"{request.model} needs more memory.")
        checkpoint = resolve(request.model)
        options = fill_defaults(request.options, checkpoint, request.turns, Settings())
        precision, budget = (
            "4bit-int4" if request.four_bit else "float32",
            checkpoint.resolve_budget(options.budget, "cpu"),
        )
        thinks = bool(checkpoint.release and checkpoint.release.thinks)
        visuals = tuple(checkpoint.plan(request.media, options, "cpu"))
        facts = {"options": options, "visuals": visuals, "family": checkpoint.family.model_types[0]}
        facts["mark_format"] = checkpoint.mark_format
        tokens = sum(visual.tokens for visual in visuals)
        yield Started(request.model, precision, 1, tokens + 10, tokens, budget, choose_seed(options), thinks, **facts)
        words = list(enumerate(re.findall(r"\s*\S+", self.text)))[len(request.answer_prefix) :]
        for number, word in words[: options.max_new_tokens]:
            if number == self.fails_after:
                raise UserError("The connection broke.")
            yield Token(number, word, number + 1.0)
        yield Finished("length" if len(words) > options.max_new_tokens else "stop")
