"""Which models the sender of a request may choose.

A menu is what one kind of visitor is offered. On a private server, the machine's owner has an open menu, and may also
name any other model, folder or server. A guest gets only the models that the owner has listed. Whoever comes through a
proxy is a guest, and so is everyone on a server that is not private or that runs on ZeroGPU.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

from gradio.context import LocalContext

from vlmdemo.chat.column import Column
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.engine.checkpoints import Checkpoint, resolve, resolve_if_known, short_name
from vlmdemo.engine.checkpoints.registry import has_fixed_precision, list_added_names, uses_api_key
from vlmdemo.engine.checkpoints.resolver import parse_model_id
from vlmdemo.engine.checkpoints.servers import add_server
from vlmdemo.engine.local.pool import Pool
from vlmdemo.engine.offers import ModelInfo, choose_default_model, describe_model, describe_models, list_offered_models
from vlmdemo.families.catalog import RELEASES, choose_rivals, find_release
from vlmdemo.families.page_prompts import PLAIN_PAGE_PROMPT, is_for_documents_only
from vlmdemo.ui.server.access import is_proxied
from vlmdemo.ui.visitor import Visitor


@dataclass(frozen=True)
class _Menu:
    """What one kind of visitor is offered."""

    models: tuple[str, ...]
    default_model: str
    is_open: bool = False  # whether they may also name any other model, folder or server


# Set where there is no Gradio request whose headers could choose the menu.
_menu_override: ContextVar[_Menu | None] = ContextVar("menu_override", default=None)


def is_guest(headers: Mapping[str, str], settings: Settings) -> bool:
    """Return whether a request with these headers may come from someone other than the machine's owner."""
    return not settings.is_private or settings.zero_gpu or is_proxied(headers)


class ModelPicker:
    """Lists and checks models. Each method goes by the menu of whoever sent the current request."""

    def __init__(self, settings: Settings, pool: Pool) -> None:
        """Check that the configured models can run, and build the menus of the guests and the owner."""
        self.pool = pool
        self._settings = settings
        # The owner lists models with `--model` (`settings.models`), or else in the settings file (`settings.entries`).
        configured_models = [resolve(model).id for model in settings.listed]
        for model in configured_models:
            resolve(model).check_runnable()
        # With no models listed, the default is the catalog's choice for this machine's device.
        settings_without_models = replace(settings, models=(), entries=())
        machine_default = choose_default_model(pool, settings_without_models)

        self._guest_menu = self._build_guest_menu(configured_models, machine_default)
        self._owner_menu = self._guest_menu
        if not is_guest({}, settings):  # The owner's own requests come through no proxy.
            self._owner_menu = _Menu(
                models=(*configured_models, *list_offered_models(settings)),
                default_model=configured_models[0] if configured_models else machine_default,
                is_open=True,
            )
        menus = (self._owner_menu, self._guest_menu)
        self._default_pairs = {menu: self._choose_pair(menu, configured_models) for menu in menus}

    # Whose menu applies.

    def use_menu_for(self, headers: Mapping[str, str]) -> AbstractContextManager[None]:
        """Return a context in which the picker answers for a request that did not come through Gradio."""
        return _override_menu(self._choose_menu(headers))

    def use_page_menu(self) -> AbstractContextManager[None]:
        """Return the context in which to build the page.

        Every visitor can read the page's initial state, so it lists only the default model and those of the guests.
        """
        default_model = self._owner_menu.default_model
        return _override_menu(_Menu((default_model, *self._guest_menu.models), default_model))

    # What the menu offers.

    @property
    def default_model(self) -> str:
        return self._menu.default_model

    @property
    def default_pair(self) -> list[Column]:
        """The two columns that a comparison or a batch starts with."""
        return self._default_pairs[self._menu]

    @property
    def is_menu_open(self) -> bool:
        """Whether the visitor may name models that are not listed."""
        return self._menu.is_open

    def is_allowed(self, model: str) -> bool:
        return self._menu.is_open or model in self._menu.models

    def check_allowed(self, model: str) -> None:
        if not self.is_allowed(model):
            raise UserError(f"This server offers only the models in the list, and not {short_name(model)}.")

    def make_column(self, model: str) -> Column:
        """Return a column for a model, in 4-bit if the settings ask for that or if it fits only so."""
        checkpoint = resolve(model)
        fits_unquantized = self.pool.can_fit(checkpoint, four_bit=False)
        fits_only_in_4bit = not fits_unquantized and self.pool.can_fit(checkpoint, four_bit=True)
        wants_4bit = self._settings.four_bit or fits_only_in_4bit
        return Column(model, four_bit=wants_4bit and not has_fixed_precision(model))

    def list_models(self, typed_models: Sequence[str] = ()) -> list[ModelInfo]:
        """Describe the menu's models, and those of a visitor's `typed_models` that the menu allows."""
        allowed_typed_models = [model for model in typed_models if self.is_allowed(model)]
        settings = replace(self._settings, models=(self.default_model,))  # so that this one is marked as the default
        return describe_models(self._list_menu_models() + allowed_typed_models, self.pool, settings)

    def list_models_to_inspect(self, visitor: Visitor) -> list[str]:
        """Return the ids that the Tiles tab offers: the menu's, the visitor's own, and then the catalog's."""
        models = [*self._list_menu_models(), *visitor.typed_models, *(release.id for release in RELEASES)]
        return [model for model in dict.fromkeys(models) if self._can_inspect(model)]

    def resolve_to_inspect(self, name: str) -> Checkpoint:
        """Return the checkpoint of a model whose layouts the visitor may see, or raise a UserError."""
        model = parse_model_id(name)
        if not self._can_inspect(model):
            self.check_allowed(model)
        return resolve(model)

    def list_loaded_models(self) -> set[tuple[str, str]]:
        """Return the id and the precision of each model that is in memory."""
        return {(model.checkpoint.id, model.precision) for model in self.pool.models}

    def find_checkpoint(self, model: str) -> Checkpoint | None:
        """Return the checkpoint of a model that a saved conversation names, if it is known here.

        A saved file must not make the server look into a folder that its visitor could not name.
        """
        if self._can_inspect(model):
            return resolve_if_known(model)
        return None

    # Adding to it.

    def add_typed_model(self, visitor: Visitor, name: str) -> str:
        """Check a model that a visitor has named, list it for them from now on, and return its canonical id."""
        model = parse_model_id(name)
        self.check_allowed(model)
        canonical_id = describe_model(resolve(model), self.pool, self._settings).model
        if canonical_id not in self._list_menu_models() + visitor.typed_models:
            visitor.typed_models.append(canonical_id)
        return canonical_id

    def add_server(self, url: str) -> list[str]:
        """Add a model server, and return its models. Only the owner may, since it makes this process call that URL."""
        if not self._menu.is_open:
            raise UserError("Only this server's owner can add another server, in the settings file.")
        return add_server(url)

    @property
    def _menu(self) -> _Menu:
        """The menu of whoever sent the current request."""
        override = _menu_override.get()
        if override:
            return override
        request = LocalContext.request.get(None)
        return self._choose_menu(request.headers if request else {})

    def _choose_menu(self, headers: Mapping[str, str]) -> _Menu:
        return self._guest_menu if is_guest(headers, self._settings) else self._owner_menu

    def _can_inspect(self, model: str) -> bool:
        """Return whether the visitor may see a model's layouts. Those of the catalog need no files, so anyone may."""
        return self.is_allowed(model) or find_release(model) is not None

    def _list_menu_models(self) -> list[str]:
        """Return the ids on the menu. An open menu also has the models of the servers that were added on the page."""
        menu = self._menu
        if menu.is_open:
            return [*menu.models, *list_added_names()]
        return list(menu.models)

    def _build_guest_menu(self, configured_models: Sequence[str], machine_default: str) -> _Menu:
        """Offer the configured models that may be shared, or else the default for this machine."""
        shared_models = [model for model in configured_models if self._can_share(model)]
        if shared_models:
            return _Menu(tuple(shared_models), default_model=shared_models[0])
        # The owner may have given even the default model's name to a server with a key.
        models = (machine_default,) if self._can_share(machine_default) else ()
        return _Menu(models, default_model=machine_default)

    def _can_share(self, model: str) -> bool:
        """Return whether guests may use a model. One that uses the owner's API key needs the owner's consent."""
        return self._settings.shares_keys or not uses_api_key(model)

    def _choose_pair(self, menu: _Menu, configured_models: Sequence[str]) -> list[Column]:
        """Return a column for the default model, and one for a second model or else for a variant of the first."""
        second_model = self._choose_second_model(menu, configured_models)
        first = self.make_column(menu.default_model)
        if second_model:
            second = self.make_column(second_model)
        elif has_fixed_precision(menu.default_model):
            second = replace(first, budget="released")
        else:
            second = replace(first, four_bit=not self._settings.four_bit)
        return [first, second]

    def _choose_second_model(self, menu: _Menu, configured_models: Sequence[str]) -> str | None:
        """Return the second configured model on the menu. If none are configured, one that the catalog suggests."""
        if configured_models:
            offered_models = [model for model in configured_models if model in menu.models]
            return offered_models[1] if len(offered_models) > 1 else None
        if menu.is_open:
            for suggested_model in choose_rivals(menu.default_model):
                if self.pool.can_fit(resolve(suggested_model), four_bit=False):
                    return suggested_model
        return None


def list_strengths(model: str) -> list[str]:
    """Return what a model is good for, of "photos", "pointing", "video", "documents" and "reasoning".

    It goes by how the model is built and asked, and not by any score.
    """
    checkpoint = resolve_if_known(model)
    if checkpoint is None:
        return ["photos"]
    if is_for_documents_only(checkpoint.page_prompt):
        return ["documents"]
    grounding = checkpoint.get_grounding()
    abilities = {
        "pointing": grounding.can_do("point") or grounding.can_do("detect"),
        "video": checkpoint.geometry.can_receive_video,
        # A model with a page prompt of its own gives a box for each block of the page.
        "documents": checkpoint.page_prompt != PLAIN_PAGE_PROMPT,
        "reasoning": checkpoint.release is not None and checkpoint.release.thinks,
    }
    return ["photos", *(name for name, is_able in abilities.items() if is_able)]


def describe_strengths(model: str) -> str:
    """Return what a model is good for as plain text, such as "photos, pointing, video"."""
    return ", ".join(list_strengths(model))


@contextmanager
def _override_menu(menu: _Menu) -> Iterator[None]:
    token = _menu_override.set(menu)
    try:
        yield
    finally:
        _menu_override.reset(token)
