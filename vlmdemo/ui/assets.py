"""The scripts and styles that the whole page loads, and their order.

A widget's own script is not listed here, since `widgets.create_widget` registers it. `server/page_html.py` sends all.
"""

from pathlib import Path

from vlmdemo.views.viewer_html import join_files, read_viewer_script, read_viewer_style

UI_FOLDER = Path(__file__).parent
ICON = UI_FOLDER / "static" / "icon.svg"

# In load order. They follow the viewer's scripts, and all run before any widget's own script.
PAGE_SCRIPTS = (
    "static/session.js",
    "static/browser_storage.js",
    "parts/message_box/drafts.js",
    "static/unanswered.js",
    "static/reply_stream.js",
    "static/fill.js",
    "static/frame.js",
    "static/page.js",
    "batch/next_step.js",
    "navigation/place.js",
    "parts/camera/live.js",
    "parts/reply/reply.js",
    "parts/reply/clips.js",
)

# In cascade order: between rules of equal specificity, the later file wins. They follow the viewer's styles.
PAGE_STYLES = (
    "parts/message_box/attachments.css",
    "batch/batch.css",
    "parts/controls/budget.css",
    "parts/camera/camera.css",
    "compare/comparison.css",
    "parts/history/history.css",
    "parts/keep/export.css",
    "navigation/notice.css",
    "static/page.css",
    "parts/reply/reply.css",
    "parts/selector/selector.css",
    "parts/message_box/tasks.css",
    "tiles/tiles.css",
    "parts/transcript/transcript.css",
)


def read_page_script() -> str:
    """Return the viewer's scripts and the page's as one script."""
    return read_viewer_script() + join_files(UI_FOLDER, PAGE_SCRIPTS)


def read_page_style() -> str:
    """Return the viewer's styles and the page's as one style sheet."""
    return read_viewer_style() + join_files(UI_FOLDER, PAGE_STYLES)
