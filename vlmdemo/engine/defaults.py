"""The options that the user left open, by model and task."""

import secrets
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import lru_cache
from typing import Any

from vlmdemo.core.fields import longest_object
from vlmdemo.core.options import Options, Sampling
from vlmdemo.core.settings import Settings
from vlmdemo.engine.checkpoints import Checkpoint
from vlmdemo.families.files import read_template
from vlmdemo.families.request import Turn

PLAIN_ANSWER_TOKENS = 1024
_TASK_LENGTH = 4096  # a box takes about 35 tokens, and a dense page a few thousand
_REASONING_LENGTH = 16_384  # recorded detections by Qwen3-VL-30B-A3B-Thinking took up to 13,539
_SEED = 0  # for sampling that the user did not ask for, so that the same question gets the same answer

# For a model whose maker advises greedy decoding, which would only run into the same loop again.
_LOOP_BREAKER = Sampling(temperature=0.7, top_p=0.8, top_k=20, presence_penalty=1.5)


def fill_defaults(options: Options, checkpoint: Checkpoint, turns: Sequence[Turn], settings: Settings) -> Options:
    """Fill in what was left open. Afterwards only the seed can be None, which asks for a random one.

    With no turns the length is the model's own, whatever the task or the fields. Batch keys hold that one.
    """
    thinking, sampling, seed = is_thinking_model(checkpoint), options.sampling, options.seed
    if thinking and options.temperature is None:  # greedy reasoning is apt to loop
        sampling = options.merge_sampling(checkpoint.family.thinking_sampling)
        seed = _SEED if seed is None and sampling.temperature else seed
    if thinking or checkpoint.family.grounding.is_reasoning_requested(options.system):
        length = _REASONING_LENGTH
    elif checkpoint.server and not checkpoint.family.writes_prompt:  # it may reason, and count that, without showing it
        length = _TASK_LENGTH
    else:  # a follow-up to a task is usually more of that task
        length = _TASK_LENGTH if any(turn.task not in (None, "describe") for turn in turns) else PLAIN_ANSWER_TOKENS
    if options.fields and turns:
        # Memory is set aside for the whole length, so named fields ask only for what they can fill.
        length += longest_object(options.fields) or settings.max_answer_tokens
    length = options.max_new_tokens or min(length, settings.max_answer_tokens)
    return replace(options.with_sampling(sampling), seed=seed, max_new_tokens=length)


def choose_seed(options: Options) -> int | None:
    """None for a greedy answer; drawn at random if the options name none."""
    if not options.temperature:
        return None
    return secrets.randbelow(10**9) if options.seed is None else options.seed


def makers_sampling(checkpoint: Checkpoint) -> Sampling:
    return checkpoint.family.thinking_sampling if is_thinking_model(checkpoint) else checkpoint.family.sampling


def get_makers_options(checkpoint: Checkpoint) -> dict[str, Any]:
    """What "the maker's settings" fills in. A Thinking model keeps the seed that it has on Auto."""
    return asdict(makers_sampling(checkpoint)) | ({"seed": _SEED} if is_thinking_model(checkpoint) else {})


def choose_sampling_after_loop(checkpoint: Checkpoint) -> Sampling:
    makers = makers_sampling(checkpoint)
    return makers if makers.temperature else _LOOP_BREAKER


def is_thinking_model(checkpoint: Checkpoint) -> bool:
    """Whether every answer begins inside a reasoning block. It is known before the tokenizer or weights are here."""
    if checkpoint.folder and (template := read_template(checkpoint.folder)):
        return _opens_reasoning(template)
    return bool(checkpoint.release and checkpoint.release.thinks)


@lru_cache(maxsize=32)
def _opens_reasoning(template: str) -> bool:
    if "<think>" not in template:
        return False
    from transformers.utils.chat_template_utils import render_jinja_template

    chat = [{"role": "user", "content": [{"type": "text", "text": "Hello."}]}]
    try:
        (prompt,), _ = render_jinja_template([chat], chat_template=template, add_generation_prompt=True)
    except Exception:  # a template that fails on a real prompt too is reported then
        return False
    return prompt.rstrip().endswith("<think>")
