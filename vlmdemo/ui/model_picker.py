"""Which models a visitor may choose, and the selector's content."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from html import escape
from itertools import groupby
from typing import Any

from gradio.context import LocalContext

from vlmdemo.chat.column import Column
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.core.units import show_bytes
from vlmdemo.engine.checkpoints import Checkpoint, resolve, resolve_if_known, short_name
from vlmdemo.engine.checkpoints.registry import has_fixed_precision, list_added_names, uses_api_key
from vlmdemo.engine.checkpoints.resolver import parse_model_id
from vlmdemo.engine.checkpoints.servers import add_server
from vlmdemo.engine.local.pool import Pool
from vlmdemo.engine.offers import ModelInfo, choose_default_model, describe_model, describe_models, list_offered_models
from vlmdemo.families.catalog import RELEASES, choose_rivals, find_release
from vlmdemo.families.other import OTHER
from vlmdemo.families.request import TASKS
from vlmdemo.ui.server.access import is_proxied
from vlmdemo.ui.visitor import Visitor
from vlmdemo.views.summary import show_precision

_LACKS = "no tiles, marks or attention"
_COLUMNS = ("Download", "Memory", "In 4-bit", "Fits here", "Licence")


@dataclass(frozen=True)
class _Menu:
    """What one kind of visitor is offered."""

    models: tuple[str, ...]
    default: str
    is_open: bool = False  # whether they may also name any other model, folder or server


_menu_in_force: ContextVar[_Menu | None] = ContextVar("menu_in_force", default=None)


class ModelPicker:
    """Answers for whoever sent the current request: this machine's user, or a guest who gets only the listed models."""

    def __init__(self, settings: Settings, pool: Pool) -> None:
        self._pool, self._settings = pool, settings
        named = [resolve(model).id for model in settings.listed]
        for model in named:
            resolve(model).check_runnable()
        machines_default = choose_default_model(pool, replace(settings, models=(), entries=()))
        shared = [model for model in named if self._may_share(model)] or [machines_default]
        # The owner may have given even the default model's name to a server with a key.
        self._guests_menu = _Menu(tuple(filter(self._may_share, shared)), shared[0])
        self._owners_menu = self._guests_menu
        if settings.is_private and not settings.zero_gpu:
            self._owners_menu = _Menu(
                (*named, *list_offered_models(settings)), (named or [machines_default])[0], is_open=True
            )
        self._pairs = {menu: self._choose_pair(menu, named) for menu in (self._owners_menu, self._guests_menu)}

    @property
    def default_model(self) -> str:
        return self._menu.default

    @property
    def default_pair(self) -> list[Column]:
        """Return the two columns that a comparison starts with."""
        return self._pairs[self._menu]

    def use_menu_for(self, headers: Mapping[str, str]) -> AbstractContextManager[None]:
        """Return a context in which the picker answers for a request that did not come through Gradio."""
        return _in_force(self._menu_for(headers))

    def use_page_menu(self) -> AbstractContextManager[None]:
        """Return a context for the page's first state, which every visitor can read, and so lists only their models."""
        default = self._owners_menu.default
        return _in_force(_Menu((default, *self._guests_menu.models), default))

    @property
    def _menu(self) -> _Menu:
        request = LocalContext.request.get(None)
        return _menu_in_force.get() or self._menu_for(request.headers if request else {})

    @property
    def _listed(self) -> list[str]:
        menu = self._menu
        return [*menu.models, *list_added_names()] if menu.is_open else list(menu.models)

    def _menu_for(self, headers: Mapping[str, str]) -> _Menu:
        return self._guests_menu if is_proxied(headers) else self._owners_menu

    def _may_share(self, model: str) -> bool:
        return self._settings.shares_keys or not uses_api_key(model)

    def _choose_pair(self, menu: _Menu, named: Sequence[str]) -> list[Column]:
        """Return the owner's first two models, or the default and a second that fits, or else a variant of it."""
        if named:
            rivals = [model for model in named if model in menu.models][1:]
        elif menu.is_open:
            rivals = [model for model in choose_rivals(menu.default) if self._pool.can_fit(resolve(model), False)]
        else:
            rivals = []
        first = self._column(menu.default)
        if rivals:
            return [first, self._column(rivals[0])]
        if has_fixed_precision(menu.default):
            return [first, replace(first, budget="released")]
        return [first, replace(first, four_bit=not self._settings.four_bit)]

    def _column(self, model: str) -> Column:
        checkpoint = resolve(model)
        only_in_4bit = not self._pool.can_fit(checkpoint, False) and self._pool.can_fit(checkpoint, True)
        return Column(model, (self._settings.four_bit or only_in_4bit) and not has_fixed_precision(model))

    def is_allowed(self, model: str) -> bool:
        return self._menu.is_open or model in self._menu.models

    def check_allowed(self, model: str) -> None:
        if not self.is_allowed(model):
            raise UserError(f"This server offers only the models in the list, and not {short_name(model)}.")

    def list_models(self, own: Sequence[str] = ()) -> list[ModelInfo]:
        """`own` are the ids that a visitor has typed."""
        settings = replace(self._settings, models=(self.default_model,))
        return describe_models([*self._listed, *filter(self.is_allowed, own)], self._pool, settings)

    def choose(self, visitor: Visitor, model: str) -> str:
        """Returns its id as vlmdemo writes it."""
        self.check_allowed(model := parse_model_id(model))
        model = describe_model(resolve(model), self._pool, self._settings).model
        if model not in self._listed + visitor.typed_models:
            visitor.typed_models.append(model)
        return model

    def add_server(self, address: str) -> list[str]:
        """Only on the visitor's own machine, since it makes this process call that address. Returns the models."""
        if not self._menu.is_open:
            raise UserError("Only this server's owner can add another server, in the settings file.")
        return add_server(address)

    def find_checkpoint(self, model: str) -> Checkpoint | None:
        """A saved file must not make the server look into a folder that a visitor could not name."""
        return resolve_if_known(model) if self.is_allowed(model) or find_release(model) else None

    def view(self, visitor: Visitor, model: str, four_bit: bool) -> dict[str, Any]:
        every = self.list_models(visitor.typed_models)
        current = next((each for each in every if each.model == model), None)
        return {
            "name": short_name(model),
            "summary": _summary(current, four_bit) if current else "",
            "table": _table(every, model),
            "memory": self._memory(),
            "warning": self._pool.device.warning,  # set as text in the browser
            "open": self._menu.is_open,
            "fixed": has_fixed_precision(model),
            "cannot": _cannot(model) if current else {},
        }

    def list_family_models(self, family: str, visitor: Visitor) -> list[str]:
        """For the tile view, which needs no weights and so may show the whole catalog anywhere."""
        found = [release.id for release in RELEASES if release.family.name == family]
        for model in filter(self.is_allowed, self._listed + visitor.typed_models):
            with suppress(UserError):
                if not find_release(model) and resolve(model).family.name == family:
                    found.append(model)
        return found

    def list_loaded_models(self) -> set[tuple[str, str]]:
        return {(model.checkpoint.id, model.precision) for model in self._pool.models}

    def _memory(self) -> str:
        pool = self._pool
        loaded = [
            f"<b>{escape(short_name(model.checkpoint.id))}</b> {escape(show_precision(model.precision))}, "
            f"{show_bytes(model.weights_bytes)}"
            for model in reversed(pool.models)
            if self.is_allowed(model.checkpoint.id)
        ]
        free = show_bytes(max(pool.measure_capacity_bytes() - pool.count_loaded_bytes(), 0))
        if pool.device.zero_gpu:
            return f"<span>{escape(pool.device.name)}, lent for each answer</span><span>{' · '.join(loaded)}</span>"
        held = f"Loaded: {' · '.join(loaded)}" if loaded else "No model is loaded yet"
        return f"<span>{escape(pool.device.name)}, {free} free</span><span>{held}</span>"


@contextmanager
def _in_force(menu: _Menu) -> Iterator[None]:
    token = _menu_in_force.set(menu)
    try:
        yield
    finally:
        _menu_in_force.reset(token)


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
