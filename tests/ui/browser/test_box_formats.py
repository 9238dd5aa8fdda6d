"""Boxes of models outside the four families, on a photo that its EXIF turns upright."""

import base64
import io

import numpy as np
import pytest
from PIL import ExifTags, Image
from playwright.sync_api import expect

from tests.fake_server import FakeServer
from tests.serving import serving
from tests.support import write_settings
from tests.ui.browser.test_viewer import MARK, picture
from tests.ui.browser.visitor import Comparing

pytestmark = pytest.mark.browser

BLUE = (0, 0, 160)
# Each stand-in's answer for the blue rectangle, which reaches from 12.5% to 50% across, and from 62.5% to 87.5% down.
ANSWERS = {
    "Qwen3.5-9B": '```json\n[{"bbox_2d": [125, 625, 500, 875], "label": "door"}]\n```',
    "gemini-2.5-flash": '```json\n[{"box_2d": [625, 125, 875, 500], "label": "door"}]\n```',
    "paligemma2-3b-mix-448": "<loc0640><loc0128><loc0896><loc0512> door",
    "unheard-of": '[{"bbox_2d": [625, 125, 875, 500], "label": "door"}]',
}


@pytest.fixture
def photo(tmp_path):
    upright = Image.new("RGB", (800, 1200), "grey")
    upright.paste(BLUE, (100, 750, 400, 1050))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(path := tmp_path / "photo.jpg", exif=exif, quality=95)
    return path


@pytest.fixture(scope="module")
def servers():
    servers = {name: FakeServer() for name in ANSWERS}
    for name, server in servers.items():
        server.script = [{"content": ANSWERS[name]}]
    yield servers
    for server in servers.values():
        server.close()


@pytest.fixture(scope="module")
def app(servers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")
    entries = [{"id": name, "url": server.url} for name, server in servers.items()]
    settings = write_settings(folder / "settings.toml", *entries)
    with serving(folder / "log", "--settings", settings, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(folder / "hub")) as url:
        yield url


def find_bounds(image, colour):
    rows, columns = np.nonzero(np.abs(np.asarray(image, int) - colour).max(-1) < 24)
    return np.array([columns.min(), rows.min(), columns.max(), rows.max()])


def measure_offset(viewer):
    """Return how far the drawn box's edges are from the blue rectangle's, in the screen's pixels."""
    image = picture(viewer)
    offsets = np.abs(find_bounds(image, MARK) - find_bounds(image, BLUE))
    return offsets[[0, 2, 3]].max()  # The label stands on the top edge.


def compare(me, *models):
    comparing = Comparing(me)
    for number, model in enumerate(models, 1):
        if number > 2:
            me.press("Add a column")
        menu = me.page.get_by_label(f"Model of column {number}").first
        menu.select_option(model)
        expect(menu.locator("[selected]")).to_have_attribute("value", model)  # Only the server's redraw sets this.
    return comparing


def test_one_comparison_draws_three_makers_boxes_on_the_same_pixels(visit, app, servers, photo):
    me = visit(app)
    comparing = compare(me, *list(ANSWERS)[:3])
    me.press("Detect")
    comparing.ask("door", photo)

    _, encoded = servers["gemini-2.5-flash"].bodies[-1]["messages"][0]["content"][0]["image_url"]["url"].split(",")
    sent = Image.open(io.BytesIO(base64.b64decode(encoded)))
    assert np.abs(find_bounds(sent, BLUE) - (100, 750, 400, 1050)).max() <= 2
    assert servers["paligemma2-3b-mix-448"].bodies[-1]["messages"][0]["content"][1]["text"] == "detect door"
    viewers = comparing.cells.locator("[data-html=viewers] vlm-viewer")
    expect(viewers).to_have_count(3)
    for viewer in viewers.all():
        assert measure_offset(viewer) <= 5
    expect(comparing.view.locator(".overlay li")).to_contain_text(["agree 100%"] * 3)
    expect(comparing.view.locator("[data-box-format]:visible")).to_have_count(0)


def test_a_correction_moves_the_box_at_once_and_is_kept(visit, app, servers, photo):
    me = visit(app)
    comparing = compare(me, "gemini-2.5-flash", "unheard-of")
    me.press("Detect")
    comparing.ask("door", photo)
    cell = comparing.cells.last
    expect(cell).to_contain_text("assumed to be xyxy/1000")
    expect(comparing.view.locator(".overlay")).to_contain_text("agree 0%")

    request_count = len(servers["unheard-of"].bodies)
    cell.locator("[data-box-format]").select_option("yxyx/1000")
    expect(comparing.view.locator(".overlay")).to_contain_text("agree 100%")
    assert measure_offset(cell.locator("[data-html=viewers] vlm-viewer")) <= 5
    assert len(servers["unheard-of"].bodies) == request_count
    expect(me.page.get_by_label("Box format of column 2").first).to_have_value("yxyx/1000")

    me.reload()
    comparing = Comparing(me)
    expect(comparing.cells.last.locator("[data-box-format]")).to_have_value("yxyx/1000")
    comparing.ask("Again")
    expect(comparing.turns.last.locator(".overlay")).to_contain_text("agree 100%")
