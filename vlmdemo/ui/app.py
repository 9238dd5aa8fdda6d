"""Build the page from its tabs, and serve it."""

import logging
import os
import threading
import time
from html import escape
from typing import NamedTuple

import gradio as gr
from starlette.middleware import Middleware
from starlette.routing import Route

from vlmdemo.chat.history.history import History
from vlmdemo.core.bundled import EXAMPLES_FOLDER
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.engine.checkpoints.resolver import limit_network_folders
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.local.scheduler import MAX_RUNNING_PER_CLIENT
from vlmdemo.media.worker_pool import warm_up_worker
from vlmdemo.ui import assets
from vlmdemo.ui.batch.tab import BatchTab
from vlmdemo.ui.chat.tab import ChatTab
from vlmdemo.ui.compare.tab import CompareTab
from vlmdemo.ui.model_picker import ModelPicker
from vlmdemo.ui.navigation.navigation import Navigation
from vlmdemo.ui.parts.history.history_dialog import create_history_dialog
from vlmdemo.ui.parts.status.status import create_status_line
from vlmdemo.ui.server import manual, page_html, pages, static_files, urls
from vlmdemo.ui.server.access import NoOtherSites
from vlmdemo.ui.server.call_limiter import CallLimiter
from vlmdemo.ui.server.endpoints import add_endpoints
from vlmdemo.ui.server.gradio_patches import forget_idle_sessions, patch_gradio
from vlmdemo.ui.server.guard import (
    NeededRoutesOnly,
    NoCachedPage,
    OwnUploadsOnly,
    UploadsWithinLimit,
    admit_only_uploads,
)
from vlmdemo.ui.server.guests import WordedForSender, word_events_for_sender
from vlmdemo.ui.server.live import Live
from vlmdemo.ui.server.openai_routes import OpenAIRoutes
from vlmdemo.ui.server.pulse import Pulse
from vlmdemo.ui.server.too_large import add_size_warning
from vlmdemo.ui.server.uploads import Uploads
from vlmdemo.ui.services import Services
from vlmdemo.ui.tiles.tab import TilesTab
from vlmdemo.ui.visitor import Visitors
from vlmdemo.ui.widgets import create_hidden_field, create_static_html

log = logging.getLogger(__name__)

_HEADER = """<header id="masthead"><h1>vlmdemo</h1>
<p>{tagline}</p>
<button type="button" class="link" data-history hidden>History</button>
<a href="manual/index.md" target="_blank">Manual</a>{log_out}</header>"""
_LOG_OUT = (
    '<span data-login title="Who is logged in"></span><a href="logout?all_session=false" data-log-out>Log out</a>'
)

_THREADS_FOR_OTHER_EVENTS = 40  # those that do not wait for the device
_EVENTS_PER_WAITING_VISITOR = 4  # an answer, a prefetch, the tile view and one more
_QUEUED_EVENTS_PER_THREAD = 4
_MAX_GRADIO_SESSIONS = 2000
_MAX_CLEAN_UP_INTERVAL_S = 60


class App(NamedTuple):
    """The app as it is built, before it is served."""

    blocks: gr.Blocks
    routes: list[Route]  # those that are not Gradio's
    owner_secret: str  # opens the history of the machine's owner; empty if there is no such history


def launch(settings: Settings) -> tuple[gr.Blocks, str]:
    """Start serving in the background. Return Gradio's app, and the URL at which the owner should open it."""
    uploads = Uploads(bool(settings.login))
    blocks, routes, owner_secret = build(settings, uploads)
    try:
        blocks.launch(
            server_name=settings.host,
            server_port=settings.port,
            prevent_thread_lock=True,
            theme=_create_theme(),
            head=page_html.render_head(blocks),
            app_kwargs={"routes": routes, "middleware": _create_guards(settings, uploads)},
            auth=list(settings.login) or None,
            auth_message=_render_login_message(),
            max_file_size=round(settings.max_file_mb * 1e6),
            max_threads=_count_event_threads(settings),
            state_session_capacity=_MAX_GRADIO_SESSIONS,
            enable_monitoring=False,
            share=settings.share,
            root_path=settings.root_path or None,
            favicon_path=assets.ICON,
            allowed_paths=[str(EXAMPLES_FOLDER)],
            footer_links=[],
            run_history=False,
            quiet=True,  # what Gradio prints is advice for programmers of Gradio apps
            ssr_mode=False,
        )
    except OSError as error:
        raise UserError(
            f"Cannot listen on {settings.host}, port {settings.port or '7860 or above'}: the port is taken or the "
            "host is not this machine. Choose another --port or --host."
        ) from error
    if owner_secret:
        return blocks, f"{blocks.local_url}?token={owner_secret}"
    return blocks, str(blocks.local_url)


def build(settings: Settings, uploads: Uploads) -> App:
    """Create the engine, the page and the routes, and start the periodic clean-up."""
    services = _create_services(settings, uploads)
    engine = services.engine
    picker = services.picker
    # An API caller may fill the queue, and have as many calls running as the scheduler allows one visitor.
    max_calls_per_caller = settings.max_queue + MAX_RUNNING_PER_CLIENT
    call_limiter = CallLimiter(max_calls_per_caller)
    with picker.use_page_menu(), gr.Blocks(title="vlmdemo", analytics_enabled=False, fill_width=True) as blocks:
        _add_components(blocks, services)
        add_endpoints(engine, picker, settings, call_limiter)

    # Gradio is not to limit how many of an event run at once: the engine's scheduler decides who uses the device, and
    # tells those who wait.
    max_queued_events = _QUEUED_EVENTS_PER_THREAD * _count_event_threads(settings)
    blocks.queue(default_concurrency_limit=None, max_size=max_queued_events)
    admit_only_uploads(blocks, uploads)
    word_events_for_sender(blocks, settings)
    patch_gradio(blocks)
    page_html.patch_templates()

    threading.Thread(target=_clean_up_periodically, args=(blocks, services), daemon=True).start()
    warm_up_worker()

    routes = [urls.ROUTE, static_files.ROUTE, manual.ROUTE, Pulse(services).route, Live(services).route]
    routes += OpenAIRoutes(engine, picker, settings, call_limiter).routes
    return App(blocks, routes, services.visitors.owner_secret)


def _create_services(settings: Settings, uploads: Uploads) -> Services:
    limit_network_folders(settings)
    engine = Engine(settings)
    picker = ModelPicker(settings, engine.pool)
    history = History(settings, uploads.results_folder, uploads.get_restore_folder, picker.find_checkpoint)
    owner_secret = history.store.read_secret() if history.store and not settings.login else ""
    visitors = Visitors(owner_secret, settings.login_is_shared)
    return Services(
        settings=settings, engine=engine, picker=picker, history=history, visitors=visitors, uploads=uploads
    )


def _add_components(blocks: gr.Blocks, services: Services) -> None:
    """Add the header, the four tabs, and the navigation between them to the page that is being built."""
    settings = services.settings
    create_static_html(_HEADER.format(tagline=page_html.TAGLINE, log_out=_LOG_OUT if settings.login else ""))
    add_size_warning(settings)

    # Each of these holds a `TabAddress`. They lie outside the tabs, since Gradio draws a tab only once it is opened.
    chat_address = create_hidden_field()
    compare_address = create_hidden_field()
    batch_address = create_hidden_field()
    with gr.Tabs(elem_id="tabs") as tab_bar:
        with gr.Tab("Chat", id="chat"):
            chat = ChatTab(services, chat_address)
        with gr.Tab("Tiles", id="tiles") as tab:
            tiles = TilesTab(services, chat, tab)
        with gr.Tab("Compare", id="comparison") as tab:
            compare = CompareTab(services, compare_address, tab)
        with gr.Tab("Batch", id="batch") as tab:
            batch = BatchTab(services, batch_address, tab)

    history_dialog = create_history_dialog()
    status_line = create_status_line()
    navigation = Navigation(services, history_dialog, tab_bar, (chat, compare, batch), tiles)
    navigation.add_listeners(blocks, status_line)


def _clean_up_periodically(blocks: gr.Blocks, services: Services) -> None:
    """Clean up at intervals until the process ends, even after a failure."""
    max_idle_s = services.settings.keep_hours * 3600
    interval_s = min(max_idle_s / 4, _MAX_CLEAN_UP_INTERVAL_S)
    while True:
        time.sleep(interval_s)
        try:
            _clean_up(blocks, services, max_idle_s)
        except Exception:
            log.exception("Clearing up failed")


def _clean_up(blocks: gr.Blocks, services: Services, max_idle_s: float) -> None:
    """Forget what has been idle for too long, and delete the uploads that nothing uses any more."""
    forget_idle_sessions(blocks)
    urls.expire(max_idle_s)
    pages.expire(max_idle_s)
    services.history.expire(max_idle_s)
    services.visitors.expire(max_idle_s)
    services.history.retry_saving()
    paths_in_use = services.history.list_paths_in_use() | services.visitors.collect_paths()
    services.uploads.expire(max_idle_s, paths_in_use)


def _create_guards(settings: Settings, uploads: Uploads) -> list[Middleware]:
    """Return the middleware that each request passes before it reaches Gradio, the outermost first."""
    guards = [
        Middleware(NoOtherSites, settings),
        Middleware(WordedForSender, settings),
        Middleware(page_html.CompressedPage),
        Middleware(NeededRoutesOnly),
        Middleware(OwnUploadsOnly, uploads),
        Middleware(UploadsWithinLimit, uploads, settings.max_uploads_gb),
    ]
    if settings.login:
        guards.append(Middleware(NoCachedPage))
    return guards


def _count_event_threads(settings: Settings) -> int:
    """Return how many events Gradio may handle at once.

    Each event that waits for the device holds a thread, and the tile view must still find a free one.
    """
    threads_for_waiting_visitors = _EVENTS_PER_WAITING_VISITOR * settings.max_queue
    return _THREADS_FOR_OTHER_EVENTS + threads_for_waiting_visitors + settings.max_running


def _create_theme() -> gr.Theme:
    # Gradio ships this font, so the page asks no other host for anything.
    # Weight 600 is left out, since Gradio's file for it lacks most letters.
    font = gr.themes.LocalFont("IBM Plex Sans", weights=(400, 700))
    theme = gr.themes.Default(
        primary_hue="sky", neutral_hue="slate", radius_size="lg", font=(font, "system-ui", "sans-serif")
    )
    return theme.set(
        checkbox_border_radius="3px",
        checkbox_border_color="*neutral_500",
        checkbox_border_color_dark="*neutral_400",
        checkbox_background_color_selected="*primary_700",
        block_info_text_color="var(--muted)",
        block_info_text_color_dark="var(--muted)",
        input_placeholder_color="*neutral_500",
        input_placeholder_color_dark="*neutral_400",
    )


def _render_login_message() -> str:
    """Return the HTML above the login form."""
    message = "<b>vlmdemo</b>: chat with vision-language models. Ask its owner for a login."
    space_host = os.environ.get("SPACE_HOST", "").split(",")[0]  # set on a Hugging Face Space
    if space_host:
        # In a Space's frame, the login's cookie is a third-party cookie, which Safari and private windows refuse.
        url = f"https://{escape(space_host)}"
        link = f'<a href="{url}" target="_blank" style="text-decoration:underline">its own tab</a>'
        message += f" If this form keeps coming back, open the app in {link}."
    return message
