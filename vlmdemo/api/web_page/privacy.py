"""Decides what of an answer may leave this machine. A web page is drawn only from the copy that is made here.

The copy is built from a list of what is safe: the user's and the model's words, numbers, layouts, the model's public
name, and some kinds of note. It has no error and no request, since those may quote a server, a key or a path. A field
or a kind of note that is added later stays out until it is listed here.
"""

import re
from dataclasses import replace
from typing import NamedTuple

from vlmdemo.chat.exchange import Exchange
from vlmdemo.core.notes import Note
from vlmdemo.engine.answer import Answer, Started
from vlmdemo.evals.batches.reporting.document import ModelTerms, find_terms
from vlmdemo.evals.batches.reporting.redaction import Redactor, strip_location

_SOURCE_SEPARATOR = re.compile(r"( \+ |, served as )")  # See `Checkpoint.source`.
# These are made of vlmdemo's own words, numbers, and the names of files, fields and settings. They are redacted all the
# same, since a saved file may hold any text.
_PUBLIC_NOTE_KINDS = ("settings", "gaps", "stills", "file", "layout", "server_layout", "no_layout")


class PublicAnswer(NamedTuple):
    exchange: Exchange
    model: ModelTerms


def list_models(exchange: Exchange, column_model: str) -> list[str]:
    """Return each model that an exchange names, with the one that it is shown under first.

    That is `column_model` only if no model has been asked.
    """
    answer = exchange.answer
    looks = [answer, *(answer.closer.answers if answer.closer else ())]
    models = [look.started.model for look in looks if look.started]
    return models or [exchange.request.model if exchange.request else column_model]


def make_public(exchange: Exchange, column_model: str, redactor: Redactor) -> PublicAnswer:
    """Return what anyone may see of an exchange. The redactor must know all of its `list_models`."""
    started = exchange.answer.started
    model = list_models(exchange, column_model)[0]
    terms = find_terms(redactor.name_model(model), model, started.source if started else None)
    return PublicAnswer(Exchange(exchange.question, _copy_answer(exchange.answer, redactor)), terms)


def _copy_answer(answer: Answer, redactor: Redactor) -> Answer:
    closer = answer.closer
    if closer:
        closer = replace(closer, answers=tuple(_copy_answer(look, redactor) for look in closer.answers))
    started = _copy_started(answer.started, redactor) if answer.started else None
    return Answer(started=started, tokens=list(answer.tokens), finish=answer.finish, closer=closer, scan=answer.scan)


def _copy_started(started: Started, redactor: Redactor) -> Started:
    notes = [note for note in started.notes if note.kind in _PUBLIC_NOTE_KINDS]
    return Started(
        model=redactor.name_model(started.model),
        source=_name_source(started),
        revision=started.revision,
        precision=started.precision,
        weights_bytes=started.weights_bytes,
        prompt_tokens=started.prompt_tokens,
        visual_tokens=started.visual_tokens,
        answer_tokens=started.answer_tokens,
        budget=started.budget,
        seed=started.seed,
        reasoning_open=started.reasoning_open,
        notes=tuple(Note(note.kind, redactor.redact_message(note.text)) for note in notes),
        kept=started.kept,
        versions=started.versions,
        cost=started.cost,
        options=started.options,
        visuals=started.visuals,
        family=started.family,
        mark_format=started.mark_format,
    )


def _name_source(started: Started) -> str | None:
    """Return what a listed model's name stands for, with each of its parts as a bare name."""
    if not started.source:
        return None
    parts = _SOURCE_SEPARATOR.split(started.source)
    parts[::2] = [strip_location(name, started.model) for name in parts[::2]]  # The others are the separators.
    return "".join(parts)
