"""Build and launch the page."""

import logging
import os
import threading
import time
from collections.abc import Callable
from html import escape

import gradio as gr
from starlette.middleware import Middleware
from starlette.routing import Route

from vlmdemo.chat.history.history import History
from vlmdemo.core.bundled import FOLDER
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.local.scheduler import MAX_RUNNING_PER_CLIENT
from vlmdemo.media.worker_pool import warm_up_worker
from vlmdemo.ui.batch.tab import BatchTab
from vlmdemo.ui.chat.tab import ChatTab
from vlmdemo.ui.compare.tab import CompareTab
from vlmdemo.ui.model_picker import ModelPicker
from vlmdemo.ui.navigation.navigation import Navigation
from vlmdemo.ui.server import manual, pages, urls
from vlmdemo.ui.server.access import NoOtherSites
from vlmdemo.ui.server.call_limiter import CallLimiter
from vlmdemo.ui.server.endpoints import add_endpoints, allow_short_calls
from vlmdemo.ui.server.gradio_patches import forget_idle_sessions, patch_gradio
from vlmdemo.ui.server.guard import (
    NeededRoutesOnly,
    NoCachedPage,
    OwnUploadsOnly,
    UploadsWithinLimit,
    admit_only_uploads,
)
from vlmdemo.ui.server.openai_routes import OpenAIRoutes
from vlmdemo.ui.server.pulse import Pulse
from vlmdemo.ui.server.too_large import add_size_warning
from vlmdemo.ui.server.uploads import Uploads
from vlmdemo.ui.services import Services
from vlmdemo.ui.tiles.tab import TilesTab
from vlmdemo.ui.visitor import Visitors
from vlmdemo.ui.widgets import UI, create_hidden_field, create_static_html, create_widget, styles
from vlmdemo.views.viewer_html import join_files, read_viewer_script, read_viewer_style

_HEADER = """<header id="masthead"><h1>vlmdemo</h1>
<p>Chat with a vision-language model, and see exactly how it cuts up your image or video.</p>
<button type="button" class="link" data-history hidden>History</button>
<a href="manual/page.md" target="_blank">Manual</a>{}</header>"""
_LOG_OUT = (
    '<span data-login title="Who is logged in"></span><a href="logout?all_session=false" data-log-out>Log out</a>'
)
_EVENTS_PER_VISITOR = 4  # an answer, work ahead, the tile view and one more

# The scripts that the whole page shares, in load order. They follow the viewer's, and all run before any component's
# own script, which `create_widget` attaches to that component.
_PAGE_SCRIPTS = (
    "static/browser_storage.js",
    "parts/message_box/drafts.js",
    "static/fill.js",
    "static/frame.js",
    "static/page.js",
    "navigation/place.js",
    "parts/reply/reply.js",
)

log = logging.getLogger(__name__)


def build(settings: Settings, uploads: Uploads) -> tuple[gr.Blocks, list[Route], str]:
    """Return the page, the routes that are not Gradio's, and the secret that opens the owner's history, if any."""
    engine = Engine(settings)
    picker = ModelPicker(settings, engine.pool)
    call_limiter = CallLimiter(settings.max_queue + MAX_RUNNING_PER_CLIENT)
    history = History(settings, uploads.results_folder, uploads.get_restore_folder, picker.find_checkpoint)
    secret = history.store.read_secret() if history.store and not settings.login else ""
    visitors = Visitors(secret, settings.login_is_shared)
    services = Services(settings, engine, picker, history, visitors, uploads)
    with picker.use_page_menu(), gr.Blocks(title="vlmdemo", analytics_enabled=False, fill_width=True) as page:
        create_static_html(_HEADER.format(_LOG_OUT if settings.login else ""))
        add_size_warning(settings)
        places = [
            create_hidden_field() for _ in range(3)
        ]  # outside the tabs, which Gradio draws only once they are opened
        with gr.Tabs(elem_id="tabs") as bar:
            with gr.Tab("Chat", id="chat"):
                chat = ChatTab(services, places[0])
            with gr.Tab("Tiles", id="tiles") as tab:
                tiles = TilesTab(services, chat, tab)
            with gr.Tab("Compare", id="comparison") as tab:
                compare = CompareTab(services, places[1], tab)
            with gr.Tab("Batch", id="batch") as tab:
                batch = BatchTab(services, places[2], tab)
        Navigation(
            page,
            services,
            create_widget(UI / "parts/history/history.html", {}),
            create_widget(UI / "parts/status/status.html"),
            bar,
            (chat, compare, batch),
            tiles,
        )
        add_endpoints(engine, picker, settings, call_limiter)
    # No limit on each event: the engine's scheduler decides who uses the device, and tells those who wait.
    page.queue(default_concurrency_limit=None, max_size=4 * _most_events(settings))
    admit_only_uploads(page, uploads)
    allow_short_calls(page)
    patch_gradio(page)
    kept_s = settings.keep_hours * 3600

    def clear_up() -> None:
        forget_idle_sessions(page)
        for expire in (urls.expire, pages.expire, history.expire, visitors.expire):
            expire(kept_s)
        history.retry_saving()
        uploads.expire(kept_s, history.list_paths_in_use() | visitors.collect_paths())

    _clean_up_periodically(min(kept_s / 4, 60), clear_up)
    warm_up_worker()
    routes = [urls.ROUTE, manual.ROUTE, Pulse(services).route]
    return page, [*routes, *OpenAIRoutes(engine, picker, settings, call_limiter).routes], secret


def _most_events(settings: Settings) -> int:
    """At once. Each that waits for the device holds a thread, and the tile view must still find one."""
    return 40 + _EVENTS_PER_VISITOR * settings.max_queue + settings.max_running


def _theme() -> gr.Theme:
    # A font that Gradio ships, so that the page asks no other host for anything. Its 600 weight lacks most letters.
    font = gr.themes.LocalFont("IBM Plex Sans", weights=(400, 700)), "system-ui", "sans-serif"
    return gr.themes.Default(primary_hue="sky", neutral_hue="slate", radius_size="lg", font=font).set(
        checkbox_border_radius="3px",
        checkbox_border_color="*neutral_500",
        checkbox_border_color_dark="*neutral_400",
        checkbox_background_color_selected="*primary_700",
        block_info_text_color="var(--muted)",
        block_info_text_color_dark="var(--muted)",
        input_placeholder_color="*neutral_500",
        input_placeholder_color_dark="*neutral_400",
    )


def _login_message() -> str:
    message = "<b>vlmdemo</b>: chat with vision-language models. Ask its owner for a login."
    if host := os.environ.get("SPACE_HOST", "").partition(",")[0]:
        # In a Space's frame the cookie is a third party's, which Safari and private windows refuse.
        link = f'<a href="https://{escape(host)}" target="_blank" style="text-decoration:underline">its own tab</a>'
        message += f" If this form keeps coming back, open the app in {link}."
    return message


def launch(settings: Settings) -> tuple[gr.Blocks, str]:
    """Start serving. Return the page, and the address at which its owner should open it."""
    uploads = Uploads(bool(settings.login))
    page, routes, secret = build(settings, uploads)
    guards = [Middleware(NoOtherSites, settings), Middleware(NeededRoutesOnly), Middleware(OwnUploadsOnly, uploads)]
    guards.append(Middleware(UploadsWithinLimit, uploads, settings.max_uploads_gb))
    if settings.login:
        guards.append(Middleware(NoCachedPage))
    try:
        page.launch(
            server_name=settings.host,
            server_port=settings.port,
            prevent_thread_lock=True,
            theme=_theme(),
            css=read_viewer_style() + styles(),
            head=f"<script>{read_viewer_script()}{join_files(UI, _PAGE_SCRIPTS)}</script>",
            app_kwargs={"routes": routes, "middleware": guards},
            auth=list(settings.login) or None,
            auth_message=_login_message(),
            max_file_size=round(settings.max_file_mb * 1e6),
            max_threads=_most_events(settings),
            state_session_capacity=2000,
            enable_monitoring=False,
            share=settings.share,
            root_path=settings.root_path or None,
            favicon_path=UI / "static" / "icon.svg",
            allowed_paths=[str(FOLDER)],
            footer_links=[],
            run_history=False,
            quiet=True,  # its advice is for programmers of Gradio apps
            ssr_mode=False,
        )
    except OSError as error:
        raise UserError(
            f"Cannot listen on {settings.host}, port {settings.port or '7860 or above'}: the port is taken or the "
            "host is not this machine. Choose another --port or --host."
        ) from error
    return page, f"{page.local_url}?token={secret}" if secret else str(page.local_url)


def _clean_up_periodically(interval_s: float, clean_up: Callable[[], None]) -> None:
    """Start a thread that calls `clean_up` at this interval until the process ends, even after a failure."""

    def repeat() -> None:
        while True:
            time.sleep(interval_s)
            try:
                clean_up()
            except Exception:
                log.exception("Clearing up failed")

    threading.Thread(target=repeat, daemon=True).start()
