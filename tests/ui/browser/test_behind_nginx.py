"""The page under a sub-path, behind nginx with the block from the docs, on a machine that has a SOCKS proxy set."""

import re
import shutil
import subprocess

import pytest
from playwright.sync_api import expect

from tests.api.test_manual import examples
from tests.conftest import unavailable
from tests.serving import eventually, free_port, is_listening, serving
from tests.support import COFFEE, noise

pytestmark = [pytest.mark.browser, pytest.mark.slow]

CONFIG = """daemon off; master_process off; pid nginx.pid; events {{}}
http {{ access_log off; {folders} server {{ listen 127.0.0.1:{port}; {block} }} }}"""


@pytest.fixture
def url(tiny_model, tmp_path, unused_proxy):
    nginx = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin") or unavailable("needs nginx")
    proxy = {"ALL_PROXY": f"socks://127.0.0.1:{unused_proxy}/", "no_proxy": "localhost,127.0.0.1"}
    flags, port = ("--model", tiny_model("qwen3_vl"), "--root-path", "/vlm"), free_port()
    with serving(tmp_path / "log", *flags, HF_HUB_OFFLINE="1", **proxy) as address:
        (block,) = examples("nginx")
        folders = " ".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        block = block.replace("http://127.0.0.1:7860", address)
        (tmp_path / "nginx.conf").write_text(CONFIG.format(folders=folders, port=port, block=block))
        with subprocess.Popen([nginx, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]) as process:
            eventually(lambda: process.poll() is not None or is_listening(port))
            yield f"http://127.0.0.1:{port}/vlm"
            process.kill()


def test_uploads_pictures_streams_and_downloads_all_stay_under_the_path(visit, url, tmp_path):
    me, failed = visit(url), []
    me.page.on("response", lambda response: response.status >= 400 and failed.append(response.url))
    noise((1200, 900)).save(large := tmp_path / "large.png")  # above nginx's own limit of 1 MB
    me.attach(large, COFFEE)
    expect(me.tiles.locator("vlm-viewer[aria-busy=false]")).to_have_count(2)
    me.setting("Answer length", 30_000)
    me.send("Go on")
    expect(me.part("answer")).not_to_be_empty()
    me.stop()
    me.wait()
    expect(me.part("facts")).to_contain_text("stopped by you")
    with me.page.expect_download() as download:
        me.page.locator("[data-export]:visible").click()
        me.page.get_by_role("button", name="Web page").click()
    assert download.value.failure() is None
    assert failed == []
    me.page.locator("#selector .current").click()
    expect(me.page.locator("#selector tr[data-model]")).to_have_text([re.compile("qwen3_vl")])
