"""Build and launch the page."""

import os
from html import escape

import gradio as gr
from starlette.middleware import Middleware

from vlmdemo.bundled import FOLDER
from vlmdemo.engine.engine import Engine
from vlmdemo.errors import UserError
from vlmdemo.media.isolation import warm_up
from vlmdemo.settings import Settings
from vlmdemo.ui import pictures
from vlmdemo.ui.batch_tab import BatchTab
from vlmdemo.ui.calming import calm, forget_idle
from vlmdemo.ui.chat_tab import ChatTab
from vlmdemo.ui.compare_tab import CompareTab
from vlmdemo.ui.endpoints import add_endpoints, allow_short_calls
from vlmdemo.ui.guard import NeededRoutesOnly, admit_only_uploads
from vlmdemo.ui.menu import Menu
from vlmdemo.ui.opener import Opener
from vlmdemo.ui.tiles_tab import TilesTab
from vlmdemo.ui.too_large import add_size_warning
from vlmdemo.ui.uploads import Uploads, every
from vlmdemo.ui.widgets import STATIC, fixed
from vlmdemo.views import markup

_HEADER = """<header id="masthead"><h1>vlmdemo</h1>
<p>Chat with a vision-language model, and see exactly how it cuts up your image or video.{}</p></header>"""
_EVENTS_PER_VISITOR = 4  # an answer, work ahead, the tile view and one more


def build(settings: Settings) -> gr.Blocks:
    engine, uploads = Engine(settings), Uploads()
    menu = Menu(settings, engine.pool)
    with gr.Blocks(title="vlmdemo", analytics_enabled=False, fill_width=True) as page:
        fixed(_HEADER.format(' <a href="logout?all_session=false">Log out</a>' * bool(settings.login)))
        add_size_warning(settings)
        with gr.Tabs(elem_id="tabs") as tabs:
            with gr.Tab("Chat", id="chat"):
                chat = ChatTab(page, engine, menu, settings)
            with gr.Tab("Tiles", id="tiles") as tab:
                TilesTab(tab, chat.session, menu, settings, engine.device.kind)
            with gr.Tab("Compare", id="comparison") as tab:
                compare = CompareTab(tab, chat.session, engine, menu, settings)
            with gr.Tab("Batch", id="batch") as tab:
                BatchTab(tab, chat.session, engine, menu, settings, uploads.results)
        Opener(tabs, chat, compare, menu, settings)
        add_endpoints(engine, menu, settings)
    # No limit on each event: the engine's scheduler decides who uses the device, and tells those who wait.
    page.queue(default_concurrency_limit=None, max_size=4 * _most_events(settings))
    admit_only_uploads(page, uploads.folder)
    allow_short_calls(page)
    calm(page)
    kept_s = settings.keep_hours * 3600

    def clear_up() -> None:
        pictures.expire(kept_s)
        forget_idle(page, kept_s)
        uploads.expire(kept_s, chat.sessions.expire(kept_s))

    every(min(kept_s / 4, 60), clear_up)
    warm_up()
    return page


def _most_events(settings: Settings) -> int:
    """At once. Each that waits for the device holds a thread, and the tile view must still find one."""
    return 40 + _EVENTS_PER_VISITOR * settings.max_queue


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


def launch(settings: Settings) -> gr.Blocks:
    page = build(settings)
    try:
        page.launch(
            server_name=settings.host,
            server_port=settings.port,
            prevent_thread_lock=True,
            theme=_theme(),
            css=markup.joined(markup.STATIC, "css") + markup.joined(STATIC, "css"),
            head=f"<script>{markup.joined(markup.STATIC, 'js')}{markup.joined(STATIC / 'shared', 'js')}</script>",
            app_kwargs={"routes": [pictures.ROUTE], "middleware": [Middleware(NeededRoutesOnly)]},
            auth=list(settings.login) or None,
            auth_message=_login_message(),
            max_file_size=round(settings.max_file_mb * 1e6),
            max_threads=_most_events(settings),
            state_session_capacity=2000,
            enable_monitoring=False,
            share=settings.share,
            root_path=settings.root_path or None,
            favicon_path=STATIC / "icon.svg",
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
    return page
