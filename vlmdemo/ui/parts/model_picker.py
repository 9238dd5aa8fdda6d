"""Which models a visitor may choose, and the selector's content."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from html import escape
from itertools import groupby
from typing import Any

from vlmdemo.catalog import RELEASES, find_release, rivals_of
from vlmdemo.chat.column import Column
from vlmdemo.checkpoints import Checkpoint, find_nearby, resolve, short_name
from vlmdemo.checkpoints.listing import has_fixed_precision
from vlmdemo.checkpoints.resolve import without_address
from vlmdemo.checkpoints.servers import add_server
from vlmdemo.engine.local.pool import Pool
from vlmdemo.engine.offers import ModelInfo, default_for, offer, offers, on_offer
from vlmdemo.errors import UserError
from vlmdemo.families.other import OTHER
from vlmdemo.request import TASKS
from vlmdemo.settings import Settings
from vlmdemo.ui.parts.visitor import Visitor
from vlmdemo.units import show_bytes
from vlmdemo.views.summary import show_precision

_LACKS = "no tiles, marks or attention"
_COLUMNS = ("Download", "Memory", "In 4-bit", "Fits here", "Licence")


class ModelPicker:
    def __init__(self, settings: Settings, pool: Pool) -> None:
        self._pool, self._settings, self._open = pool, settings, settings.on_loopback and not settings.zero_gpu
        named = [resolve(model).id for model in settings.listed]
        for model in named:
            resolve(model).check_runnable()
        self.default = named[0] if named else default_for(pool, settings)
        self._listed = named + on_offer(settings) if self._open else named or [self.default]
        # Two that are worth comparing: the owner's first, or the default and a second that fits, or a variant of it.
        fitting = (each for each in rivals_of(self.default) if self.allows(each) and pool.fits(resolve(each), False))
        rivals = named[1:] if named else list(fitting)
        self.pair = [self._column(model) for model in (self.default, *rivals[:1])]
        if not rivals:
            variant = (
                {"budget": "released"} if has_fixed_precision(self.default) else {"four_bit": not settings.four_bit}
            )
            self.pair.append(replace(self.pair[0], **variant))

    def _column(self, model: str) -> Column:
        checkpoint = resolve(model)
        only_in_4bit = not self._pool.fits(checkpoint, False) and self._pool.fits(checkpoint, True)
        return Column(model, (self._settings.four_bit or only_in_4bit) and not has_fixed_precision(model))

    def allows(self, model: str) -> bool:
        return self._open or model in self._listed

    def check(self, model: str) -> None:
        if not self.allows(model):
            raise UserError(f"This server offers only the models in the list, and not {short_name(model)}.")

    def models(self, own: Sequence[str] = ()) -> list[ModelInfo]:
        """`own` are the ids that a visitor has typed."""
        return offers([*self._listed, *own], self._pool, self._settings)

    def choose(self, visitor: Visitor, model: str) -> str:
        """Returns its id as vlmdemo writes it."""
        self.check(model := without_address(model))
        model = offer(resolve(model), self._pool, self._settings).model
        if model not in self._listed + visitor.own_models:
            visitor.own_models.append(model)
        return model

    def add_server(self, address: str) -> list[str]:
        """Only on the visitor's own machine, since it makes this process call that address. Returns the models."""
        if not self._open:
            raise UserError("Only this server's owner can add another server, in the settings file.")
        names = add_server(address)
        self._listed += [name for name in names if name not in self._listed]
        return names

    def find(self, model: str) -> Checkpoint | None:
        """A saved file must not make the server look into a folder that a visitor could not name."""
        return find_nearby(model) if self.allows(model) or find_release(model) else None

    def view(self, visitor: Visitor, model: str, four_bit: bool) -> dict[str, Any]:
        every = self.models(visitor.own_models)
        current = next((each for each in every if each.model == model), None)
        return {
            "name": short_name(model),
            "summary": _summary(current, four_bit) if current else "",
            "table": _table(every, model),
            "memory": self._memory(),
            "warning": self._pool.device.warning,  # set as text in the browser
            "open": self._open,
            "fixed": has_fixed_precision(model),
            "cannot": _cannot(model) if current else {},
        }

    def of_family(self, family: str, visitor: Visitor) -> list[str]:
        """For the tile view, which needs no weights and so may show the whole catalog anywhere."""
        found = [release.id for release in RELEASES if release.family.name == family]
        for model in self._listed + visitor.own_models:
            with suppress(UserError):
                if not find_release(model) and resolve(model).family.name == family:
                    found.append(model)
        return found

    def loaded(self) -> set[tuple[str, str]]:
        return {(model.checkpoint.id, model.precision) for model in self._pool.models}

    def _memory(self) -> str:
        pool = self._pool
        loaded = [
            f"<b>{escape(short_name(model.checkpoint.id))}</b> {escape(show_precision(model.precision))}, "
            f"{show_bytes(model.weights_bytes)}"
            for model in reversed(pool.models)
        ]
        free = show_bytes(max(pool.capacity_bytes() - pool.held_bytes(), 0))
        if pool.device.zero_gpu:
            return f"<span>{escape(pool.device.name)}, lent for each answer</span><span>{' · '.join(loaded)}</span>"
        held = f"Loaded: {' · '.join(loaded)}" if loaded else "No model is loaded yet"
        return f"<span>{escape(pool.device.name)}, {free} free</span><span>{held}</span>"


def _cannot(model: str) -> dict[str, str]:
    checkpoint = resolve(model)
    tasks = {task: reason for task in TASKS if (reason := checkpoint.why_not(task))}
    return tasks | ({"closer": f"It {reason}."} if (reason := checkpoint.why_no_attention) else {})


def _summary(each: ModelInfo, four_bit: bool) -> str:
    facts = ["runs on a server"] if each.remote else _local_facts(each, four_bit)
    if each.commercial is False:
        facts.append('<span class="warn">non-commercial</span>')
    if each.family == OTHER.name:
        facts.append(_LACKS)
    return " · ".join(facts)


def _local_facts(each: ModelInfo, four_bit: bool) -> list[str]:
    download = f"{show_bytes(each.download_bytes)} to download" if each.download_bytes else "its weights are not here"
    facts = ["downloaded" if each.downloaded else download, *(["4-bit"] if each.fixed_precision == "4bit" else [])]
    fits = each.fits_4bit if four_bit else each.fits
    if four_bit or not fits:  # only then does it matter
        facts.append(f"needs {show_bytes(each.memory_4bit_bytes if four_bit else each.memory_bytes)} of memory")
    if not fits:
        facts.append(f'<span class="warn">{"fits only in 4-bit" if each.fits_4bit else "too large for here"}</span>')
    return facts


def _table(every: list[ModelInfo], current: str) -> str:
    head = "".join(f'<th scope="col">{name}</th>' for name in ("Model", *_COLUMNS))
    groups = "".join(
        f'<tbody><tr class="family"><th colspan="6" scope="rowgroup">{escape(family)}'
        f"{f' <small>{_LACKS}</small>' if family == OTHER.name else ''}</th></tr>"
        f"{''.join(_row(each, each.model == current) for each in members)}</tbody>"
        for family, members in groupby(every, lambda each: each.family)
    )
    return f"<table><thead><tr>{head}</tr></thead>{groups}</table>"


def _row(each: ModelInfo, chosen: bool) -> str:
    download = show_bytes(each.download_bytes) if each.download_bytes else "unknown"
    fits = "yes" if each.fits else f'<span class="warn">{"in 4-bit" if each.fits_4bit else "no"}</span>'
    cells = (
        download + (' <span class="good">✓ downloaded</span>' if each.downloaded else ""),
        show_bytes(each.memory_bytes),
        show_bytes(each.memory_4bit_bytes),
        fits,
        f'<span class="warn">{each.terms}</span>' if each.commercial is False else each.terms,
    )
    cells = ("none: on a server", "–", "–", "–", cells[-1]) if each.remote else cells
    model = escape(each.model)
    return (
        f'<tr data-model="{model}" aria-current="{str(chosen).lower()}">'
        f'<th scope="row"><button type="button" title="{model}">{escape(short_name(each.model))}</button></th>'
        + "".join(f'<td data-label="{label}">{cell}</td>' for label, cell in zip(_COLUMNS, cells, strict=True))
        + "</tr>"
    )
