"""Choose values for the options that the user left on Auto, according to the model and the task.

A Thinking model is one that reasons before every answer. A model's maker is the lab that released it, and "the maker's
settings" are the sampling options that the lab recommends.
"""

import secrets
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import lru_cache
from typing import Any

from vlmdemo.core.fields import count_max_object_bytes
from vlmdemo.core.options import Options, Sampling
from vlmdemo.core.settings import Settings
from vlmdemo.engine.checkpoints import Checkpoint
from vlmdemo.engine.reasoning import OPEN_REASONING
from vlmdemo.families.files import read_template
from vlmdemo.families.request import READING_TASKS, Turn

PLAIN_ANSWER_TOKENS = 1024
_TASK_ANSWER_TOKENS = 4096  # A bounding box takes about 35 tokens.
_PAGE_ANSWER_TOKENS = 8192  # A dense page takes a few thousand, and its markup and boxes may double that.
_REASONING_ANSWER_TOKENS = 16_384  # Recorded detections by Qwen3-VL-30B-A3B-Thinking took up to 13,539.

_DEFAULT_SEED = 0  # For sampling that the user did not ask for, so that the same question gets the same answer.
_RANDOM_SEED_LIMIT = 10**9

# The sampling for a retry when the maker advises greedy decoding, which would only run into the same loop again.
_LOOP_BREAKING_SAMPLING = Sampling(temperature=0.7, top_p=0.8, top_k=20, presence_penalty=1.5)


def fill_defaults(options: Options, checkpoint: Checkpoint, turns: Sequence[Turn], settings: Settings) -> Options:
    """Return the options with the sampling, the answer length and any box format of the settings filled in.

    The seed may stay None, and `choose_seed` then draws one.

    A batch calls this with no turns, and gets a length that depends on neither the task nor the fields. That length is
    hashed into the keys of its stored answers, so if it changed, they would no longer be found.
    """
    is_thinking = is_thinking_model(checkpoint)
    sampling = options.sampling
    seed = options.seed
    if is_thinking and options.temperature is None:  # Greedy reasoning is apt to loop.
        sampling = options.merge_sampling(checkpoint.family.thinking_sampling)
        if seed is None and sampling.temperature:
            seed = _DEFAULT_SEED

    default_tokens = _choose_answer_tokens(checkpoint, is_thinking, options.system, turns)
    if options.fields and turns:
        # Add room for the JSON object, at a token for each byte. A list of field names has a known longest object, and
        # asking for more would reserve memory in vain. A schema has none, so it gets the highest limit.
        default_tokens += count_max_object_bytes(options.fields) or settings.max_answer_tokens
    max_new_tokens = options.max_new_tokens or min(default_tokens, settings.max_answer_tokens)
    box_format = checkpoint.choose_box_format(options.box_format)
    return replace(options.with_sampling(sampling), seed=seed, max_new_tokens=max_new_tokens, box_format=box_format)


def _choose_answer_tokens(checkpoint: Checkpoint, is_thinking: bool, system: str, turns: Sequence[Turn]) -> int:
    if is_thinking or checkpoint.family.grounding.is_reasoning_requested(system):
        return _REASONING_ANSWER_TOKENS
    if any(turn.task in READING_TASKS for turn in turns):
        return _PAGE_ANSWER_TOKENS
    if checkpoint.server and not checkpoint.family.writes_prompt:
        return _TASK_ANSWER_TOKENS  # An unknown model on a server may spend tokens on reasoning that it does not show.
    # A task in any turn counts, since a follow-up to a task is usually more of that task.
    if any(turn.task not in (None, "describe") for turn in turns):
        return _TASK_ANSWER_TOKENS
    return PLAIN_ANSWER_TOKENS


def choose_seed(options: Options) -> int | None:
    """Return the seed to sample with, which is random if the options have none. A greedy answer gets None."""
    if not options.temperature:
        return None
    if options.seed is None:
        return secrets.randbelow(_RANDOM_SEED_LIMIT)
    return options.seed


def get_makers_options(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the maker's settings, by option name. For a Thinking model they include our default seed."""
    values = asdict(_get_recommended_sampling(checkpoint))
    if is_thinking_model(checkpoint):
        values["seed"] = _DEFAULT_SEED
    return values


def choose_sampling_after_loop(checkpoint: Checkpoint) -> Sampling:
    """Return the sampling with which to retry an answer that fell into a loop."""
    sampling = _get_recommended_sampling(checkpoint)
    return sampling if sampling.temperature else _LOOP_BREAKING_SAMPLING


def _get_recommended_sampling(checkpoint: Checkpoint) -> Sampling:
    family = checkpoint.family
    return family.thinking_sampling if is_thinking_model(checkpoint) else family.sampling


def is_thinking_model(checkpoint: Checkpoint) -> bool:
    """Tell whether every answer begins inside a reasoning block. This needs neither the tokenizer nor the weights."""
    chat_template = read_template(checkpoint.folder) if checkpoint.folder else None
    if chat_template:
        return _is_thinking_template(chat_template)
    return bool(checkpoint.release and checkpoint.release.thinks)


def _is_thinking_template(chat_template: str) -> bool:
    """Tell whether the prompts that a chat template makes end by opening a reasoning block."""
    return OPEN_REASONING in chat_template and render_sample_prompt(chat_template).rstrip().endswith(OPEN_REASONING)


@lru_cache(maxsize=32)
def render_sample_prompt(chat_template: str) -> str:
    """Return the prompt that a chat template makes of a one-word message, or "" if it fails."""
    from transformers.utils.chat_template_utils import render_jinja_template

    chat = [{"role": "user", "content": [{"type": "text", "text": "Hello."}]}]
    try:
        (prompt,), _ = render_jinja_template([chat], chat_template=chat_template, add_generation_prompt=True)
    except Exception:  # If the template fails on a real prompt too, the error is reported then.
        return ""
    return prompt
