"""Build and launch the page."""

import gradio as gr

from vlmdemo.bundled import FOLDER
from vlmdemo.engine.local import Engine
from vlmdemo.errors import UserError
from vlmdemo.settings import Settings
from vlmdemo.ui import pictures
from vlmdemo.ui.batch_tab import BatchTab
from vlmdemo.ui.calming import calm
from vlmdemo.ui.chat_tab import ChatTab
from vlmdemo.ui.compare_tab import CompareTab
from vlmdemo.ui.menu import Menu
from vlmdemo.ui.opener import Opener
from vlmdemo.ui.tiles_tab import TilesTab
from vlmdemo.ui.widgets import STATIC, fixed
from vlmdemo.views import markup

_HEADER = """<header id="masthead"><h1>vlmdemo</h1>
<p>Chat with a vision-language model, and see exactly how it cuts up your image or video.</p></header>"""
_HOUR, _DAY = 3600, 86_400


def build(settings: Settings) -> gr.Blocks:
    engine = Engine(settings)
    menu = Menu(settings, engine.pool)
    with gr.Blocks(title="vlmdemo", analytics_enabled=False, fill_width=True, delete_cache=(_HOUR, _DAY)) as page:
        fixed(_HEADER)
        with gr.Tabs(elem_id="tabs") as tabs:
            with gr.Tab("Chat", id="chat"):
                chat = ChatTab(page, engine, menu, settings)
            with gr.Tab("Tiles", id="tiles") as tab:
                TilesTab(tab, chat.session, menu, settings, engine.device.kind)
            with gr.Tab("Compare", id="comparison") as tab:
                compare = CompareTab(tab, chat.session, engine, menu, settings)
            with gr.Tab("Batch", id="batch") as tab:
                BatchTab(tab, chat.session, engine, menu, settings)
        Opener(tabs, chat, compare, menu, settings)
    # No limit here: the engine's scheduler decides who uses the device.
    page.queue(default_concurrency_limit=None)
    calm(page)
    return page


def _theme() -> gr.Theme:
    # A font that Gradio ships, so that the page asks no other host for anything. Its 600 weight lacks most letters.
    font = gr.themes.LocalFont("IBM Plex Sans", weights=(400, 700)), "system-ui", "sans-serif"
    return gr.themes.Default(primary_hue="sky", neutral_hue="slate", radius_size="lg", font=font).set(
        checkbox_background_color_selected="*primary_700",
        block_info_text_color="var(--muted)",
        block_info_text_color_dark="var(--muted)",
        input_placeholder_color="*neutral_500",
        input_placeholder_color_dark="*neutral_400",
    )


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
            app_kwargs={"routes": [pictures.ROUTE]},
            favicon_path=STATIC / "icon.svg",
            allowed_paths=[str(FOLDER)],
            footer_links=[],
            run_history=False,
            ssr_mode=False,
        )
    except OSError as error:
        raise UserError(
            f"Cannot listen on {settings.host}, port {settings.port or '7860 or above'}: the port is taken or the "
            "host is not this machine. Choose another --port or --host."
        ) from error
    return page
