"""One model on a real vLLM and on our engine, and the answers of both in a form that can be compared."""

import math
import os
import shlex
from contextlib import contextmanager
from typing import NamedTuple

import pytest
from openai import OpenAI

from tests.serving import listening
from tests.support import ask, token_ids, write_settings
from vlmdemo.core.settings import load_settings
from vlmdemo.engine.checkpoints import resolve, use_entries
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.remote import backend
from vlmdemo.families.prompt import Prompter
from vlmdemo.families.serving import build_serve_command

_CONTEXT = 4096
_START_TIMEOUT_S = 900
_STOP_TIMEOUT_S = 120
# With the default precision, rounding would hide small differences. Compiling would take minutes.
_TEST_FLAGS = ("--host", "127.0.0.1", "--served-model-name", "served", "--dtype", "float32", "--enforce-eager")
_GREEDY = {"max_new_tokens": 16, "temperature": 0, "presence_penalty": 0}


class Result(NamedTuple):
    prompt_ids: list[int]
    token_ids: list[int]
    probabilities: list[float]


@contextmanager
def serve(model, folder, pruning=0.0):
    """Start the program in `VLLM` with our own serve command, and provide a `Served` for it."""
    _, *arguments = build_serve_command(model, resolve(model).family, _CONTEXT, pruning=pruning)
    command = [*shlex.split(os.environ["VLLM"]), *arguments, *_TEST_FLAGS]
    with listening(folder / "vllm.log", command, timeout_s=_START_TIMEOUT_S, VLLM_NO_USAGE_STATS="1") as address:
        yield Served(model, f"{address}/v1", folder)
        # A vLLM that is killed leaves its shared memory behind.
        address.process.terminate()
        address.process.wait(_STOP_TIMEOUT_S)


class Served:
    """A model that both vLLM and our engine run."""

    def __init__(self, model, url, folder):
        self.model = model
        self.is_cpu_build = "device_config=cpu" in (folder / "vllm.log").read_text()
        entry = {"name": "far", "id": model, "url": url, "served_as": "served"}
        path = write_settings(folder / "settings.toml", entry, dtype="float32", stop_on_repeat=False)
        self._settings = load_settings(path, device="cpu")
        self._engine = Engine(self._settings)
        self._client = OpenAI(base_url=url, api_key="none", max_retries=0)

    def ask_through_app(self, *turns, **options):
        """Return vLLM's answer as a user of the app gets it."""
        use_entries(self._settings.entries)
        return ask(self._engine, "far", *turns, **_GREEDY | options)

    def ask_vllm(self, *turns, **options):
        """Return vLLM's result for the app's own request, which is sent a second time to ask for the ids."""
        bodies = []
        build_body = backend.build_request_body

        def record_body(*arguments, **keywords):
            bodies.append(build_body(*arguments, **keywords))
            return bodies[-1]

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(backend, "build_request_body", record_body)
            answer = self.ask_through_app(*turns, **options)
        body = {name: value for name, value in bodies[-1].items() if name not in ("stream", "stream_options")}
        body["extra_body"] = body["extra_body"] | {"return_token_ids": True}
        reply = self._client.chat.completions.create(**body, logprobs=True)
        (choice,) = reply.choices
        assert answer.text == choice.message.content.strip(), (answer.text, choice.message.content)
        probabilities = [math.exp(token.logprob) for token in choice.logprobs.content]
        return Result(reply.prompt_token_ids, choice.token_ids, probabilities)

    def ask_ours(self, *turns, edit_prompt=None, **options):
        """Return our engine's result. `edit_prompt` is given the prompt and the prompter, and returns another."""
        prompts = []
        build = Prompter.build

        def build_edited(prompter, *arguments, **keywords):
            prompt = build(prompter, *arguments, **keywords)
            prompts.append(edit_prompt(prompt, prompter) if edit_prompt else prompt)
            return prompts[-1]

        self._engine.pool.trim_caches(0)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Prompter, "build", build_edited)
            answer = ask(self._engine, self.model, *turns, **_GREEDY | options)
        return Result(prompts[-1].ids, token_ids(answer), [token.probability for token in answer.tokens])


def assert_same(ours, theirs):
    assert ours.prompt_ids == theirs.prompt_ids, (ours.prompt_ids, theirs.prompt_ids)
    assert_same_answer(ours, theirs)


def assert_same_answer(ours, theirs):
    assert ours.token_ids == theirs.token_ids, (ours.token_ids, theirs.token_ids)
    difference = max(abs(a - b) for a, b in zip(ours.probabilities, theirs.probabilities, strict=True))
    print(f"{len(ours.token_ids)} equal tokens, whose probabilities differ by up to {difference:.1e}")
    assert difference < 1e-4, (ours.probabilities, theirs.probabilities)
