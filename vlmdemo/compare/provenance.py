"""What made an answer, and the command that makes it again."""

import shlex
from collections.abc import Sequence
from typing import Any

from vlmdemo.conversation import Request
from vlmdemo.exchange import Exchange
from vlmdemo.media import show_pages


def provenance(exchange: Exchange) -> dict[str, Any]:
    request, started = exchange.request, exchange.answer.started
    assert request and started
    return {
        "model": started.model,
        "source": started.source,
        "revision": started.revision,
        "precision": started.precision,
        "device": started.device,
        "budget": started.budget or "released",
        "pruning": request.options.pruning,
        "system": request.options.system,
        "temperature": request.options.temperature,
        "top_p": request.options.top_p,
        "seed": started.seed,
        "max_new_tokens": request.options.max_new_tokens,
        "versions": dict(started.versions),
    }


def answer_record(exchange: Exchange) -> dict[str, Any]:
    answer, started = exchange.answer, exchange.answer.started
    assert started
    return {
        "text": answer.text,
        "reasoning": answer.reasoning,
        "marks": [mark.record() for mark in exchange.grounded.marks],
        "finish": answer.finish,
        "notes": list(started.notes),
        "prompt_tokens": started.prompt_tokens,
        "visual_tokens": started.visual_tokens,
        "reused_tokens": started.reused_tokens,
        "answer_tokens": answer.length,
        "first_token_s": answer.first_token_s,
        "tokens_per_s": answer.tokens_per_s,
        "weights_bytes": started.weights_bytes,
    } | provenance(exchange)


def command(thread: Sequence[Exchange], files: Sequence[str] | None = None) -> str | None:
    """For the last answer. None where flags cannot retell its conversation, and only a saved file can.

    The files go by their names, unless their paths are given.
    """
    first, last = thread[0], thread[-1]
    flags = _flags(last)
    for earlier in thread[:-1]:
        if earlier.answer.finish not in ("stop", "length") or _flags(earlier) != flags:
            return None
    if any(each.question.media or each.question.task for each in thread[1:]):
        return None
    media = first.question.media
    names = list(dict.fromkeys(item.path.name for item in media))
    if len(names) != len({item.path for item in media}):
        return None
    if pages := show_pages(page for item in media if (page := getattr(item, "page", None))):
        flags.append(f"--pages={pages}")
    flags += [f"--task={first.question.task}"] * bool(first.question.task)
    flags += [f"--then={each.question.text}" for each in thread[1:]]
    words = [first.question.text, *(names if files is None else files)]
    if any(word.startswith("-") for word in words):
        return shlex.join(["vlmdemo", "ask", *flags, "--", *words])
    return shlex.join(["vlmdemo", "ask", *words, *flags])


def _flags(exchange: Exchange) -> list[str]:
    made, request = provenance(exchange), exchange.request
    assert isinstance(request, Request)
    names = ["model", "budget", "max_new_tokens", *(name for name in ("pruning", "system") if made[name])]
    names += ["temperature", "top_p", "seed"] if made["temperature"] else []
    flags = [f"--{name.replace('_', '-')}={made[name]}" for name in names]
    if request.four_bit:
        method = made["precision"].removeprefix("4bit-")
        flags += ["--4bit", *[f"--4bit-method={method}"] * (method in ("int4", "nf4"))]
    return flags
