"""The app in front of a stand-in model server, whose streams a test can hold or break."""

from contextlib import contextmanager

from playwright.sync_api import expect

from tests.fake_server import WAIT
from tests.scripted_engine import QWEN
from tests.serving import eventually, serving
from tests.support import write_settings

ENDLESS = [{"content": "So far "}, WAIT]


def saying(text):
    return [{"content": text}]


@contextmanager
def serving_models(folder, model_server, **options):
    """Serve the models `near`, `far` and `third`, which the stand-in tells apart by the name in each request."""
    entries = [model_server.entry(QWEN, name=name, served_as=name, api="openai") for name in ("near", "far", "third")]
    settings = write_settings(folder / "settings.toml", *entries)
    environment = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(folder / "hub")}
    with serving(folder / "log", "--settings", settings, **environment | options) as address:
        yield address


def attached(me):
    return me.page.locator("#message .thumbnail-wrapper")


def expect_attached(me, *names):
    expect(attached(me)).to_have_count(len(names))
    for position, name in enumerate(names):
        expect(attached(me).nth(position)).to_have_attribute("data-name", name)


def let_it_be_stored(me):
    """Wait out the pause in typing after which the page hands in a draft, and then for the server to confirm it."""
    me.page.wait_for_timeout(2000)
    me.page.wait_for_function("Object.keys(Drafts.unstored()).length === 0")


def wait_for_held(me, held, text):
    """Return the held routes whose requests have this text, once there is one."""

    def find_routes():
        me.window.wait_for_timeout(50)  # Playwright hands over a route only during one of its calls.
        return [route for route in held if text in route.request.post_data]

    return eventually(find_routes)


def count_pictures(body):
    parts = [
        part for message in body["messages"] if isinstance(message["content"], list) for part in message["content"]
    ]
    return sum(part["type"] == "image_url" for part in parts)
