"""The page loads only the files that are named, so one that is left out would go unnoticed."""

from vlmdemo.ui.assets import PAGE_STYLES, UI_FOLDER
from vlmdemo.ui.opened import server


def test_every_style_sheet_is_listed_once():
    listed = sorted(UI_FOLDER / name for name in (*PAGE_STYLES, *server.STYLES))
    assert listed == sorted(UI_FOLDER.rglob("*.css"))
