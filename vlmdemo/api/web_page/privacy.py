"""Decides what of an answer may leave this machine. A web page is drawn only from the copy that is made here.

The copy is built from a list of what is safe: the user's and the model's words, numbers, layouts, and the model's bare
name. It has no error, no stored note and no request, since any of those may quote a server, a key or a path. A field
that is added to an answer later stays out until it is listed here.
"""

import re
from dataclasses import replace
from pathlib import PureWindowsPath
from typing import NamedTuple
from urllib.parse import urlsplit

from vlmdemo.chat.exchange import Exchange
from vlmdemo.engine.answer import Answer, Started
from vlmdemo.engine.checkpoints.registry import find_entry
from vlmdemo.evals.batches.reporting.document import ModelTerms, find_terms

_UNNAMED = "A model on a server"
_ADDED_SERVER = re.compile(r" at \S+$")  # A model that was added by its server's address is called "ID at HOST".
_URL_START = re.compile(r"(?<![a-z])[a-z]+://[^/\s]*", re.IGNORECASE)
_WEIGHTS_SUFFIX = re.compile(r"\.(?:gguf|safetensors|bin|onnx)$", re.IGNORECASE)
_ADDRESSES = (
    re.compile(r"[@?]\S*"),  # a host after a name, or a query
    re.compile(r"\d{1,3}(?:[.-]\d{1,3}){3}(?::\d+)?"),  # IPv4
    re.compile(r"\[[0-9A-Fa-f:]+\](?::\d+)?"),  # IPv6
    re.compile(r"(?<![\w.-])[\w.-]+(?::\d{2,5}|\.[A-Za-z]{2,}(?::\d+)?)(?![\w.])"),  # a host with a port or a domain
)
_SOURCE_SEPARATOR = re.compile(r"( \+ |, served as )")  # See `Checkpoint.source`.


class PublicAnswer(NamedTuple):
    exchange: Exchange
    model: ModelTerms


def make_public(exchange: Exchange, column_model: str) -> PublicAnswer:
    """Return what anyone may see of an exchange. `column_model` is named if no model has been asked."""
    started = exchange.answer.started
    model = exchange.request.model if exchange.request else column_model
    if started:
        model = started.model
    terms = find_terms(name_model(model), model, started.source if started else None)
    return PublicAnswer(Exchange(exchange.question, _copy_answer(exchange.answer)), terms)


def name_model(model: str) -> str:
    """Return a model's bare name, without its folder or its server."""
    return _strip_location(model, _list_host_names(model))


def _copy_answer(answer: Answer) -> Answer:
    closer = answer.closer
    if closer:
        closer = replace(closer, answers=tuple(_copy_answer(look) for look in closer.answers))
    started = _copy_started(answer.started) if answer.started else None
    return Answer(started=started, tokens=list(answer.tokens), finish=answer.finish, closer=closer, scan=answer.scan)


def _copy_started(started: Started) -> Started:
    return Started(
        model=name_model(started.model),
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
    hosts = _list_host_names(started.model)
    parts = _SOURCE_SEPARATOR.split(started.source)
    parts[::2] = [_strip_location(name, hosts) for name in parts[::2]]  # The others are the separators.
    return "".join(parts)


def _list_host_names(model: str) -> list[str]:
    """Return the ways to write the host of a model's server, the longest first."""
    entry = find_entry(model)
    if entry is None or entry.server is None:
        return []
    address = urlsplit(entry.server.url)
    host = address.hostname or ""
    machine = host.partition(".")[0]
    names = [f"{host}:{address.port}", host] if machine.isdigit() else [f"{host}:{address.port}", host, machine]
    return [name for name in names if name]


def _strip_location(name: str, hosts: list[str]) -> str:
    """Return the last part of an id, a path or a URL, without these hosts or anything else that reads as an address."""
    name = _URL_START.sub("", _ADDED_SERVER.sub("", name))
    name = PureWindowsPath(name).name  # This kind of path splits at both kinds of slash.
    name = _WEIGHTS_SUFFIX.sub("", name)
    for address in _ADDRESSES:
        name = address.sub("", name)
    for host in hosts:
        name = re.sub(rf"(?<![^\W_]){re.escape(host)}(?![^\W_])", "", name, flags=re.IGNORECASE)
    return " ".join(name.replace("()", "").split()).strip(" -_:") or _UNNAMED
