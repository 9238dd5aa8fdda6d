"""`vlmdemo serve` with a public link, with proxies set, and on a port that is taken."""

import os
import socket
import subprocess
import sys

import pytest
from gradio_client.exceptions import AppError

from tests.serving import eventually, serving
from tests.support import ROOT, SMOLVLM_500M, ask, user
from tests.ui.server import tunnel
from vlmdemo.cli import main
from vlmdemo.core.proxies import exempt_loopback
from vlmdemo.core.settings import Settings
from vlmdemo.engine.engine import Engine


@pytest.fixture
def environment(monkeypatch):
    """With no proxy of this machine's, and as it was afterwards."""
    monkeypatch.setattr(
        os, "environ", {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    )
    return os.environ


@pytest.mark.slow
def test_a_public_link_is_off_loopback_and_is_made_with_a_web_proxy_set(connect, tiny_model, tmp_path, unused_proxy):
    log, listed = tmp_path / "log", tiny_model("isaac")
    proxy = {"HTTP_PROXY": f"http://127.0.0.1:{unused_proxy}", "no_proxy": "", "NO_PROXY": ""}
    flags = "--share", "--public", "--model", listed
    with serving(log, *flags, program=(tunnel.__file__,), HF_HUB_OFFLINE="1", **proxy) as address:
        eventually(lambda: f"public URL: {tunnel.LINK}" in log.read_text())
        assert "with no login" in log.read_text()
        client = connect(address)
        assert [each["model"] for each in client.predict(api_name="/models")] == [listed]
        assert client.predict("Hi", max_new_tokens=2, api_name="/chat")["finish"] == "length"
        for model in (tiny_model("molmo2"), SMOLVLM_500M):
            with pytest.raises(AppError, match="only the models in the list"):
                client.predict("Hi", model=model, api_name="/chat")


def test_a_port_in_use_is_told_before_anything_is_loaded():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = [sys.executable, "-X", "importtime", ROOT / "app.py", "--port", str(port := taken.getsockname()[1])]
        done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert f"Port {port} is in use" in done.stderr
    assert not {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()} & {"torch", "gradio"}


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "all_proxy"])
def test_a_model_server_on_loopback_is_reached_without_the_proxy(
    environment, unused_proxy, fake_server, listing, tiny_model, variable
):
    environment |= {variable: f"http://127.0.0.1:{unused_proxy}", "no_proxy": "intranet.invalid"}
    exempt_loopback(settings := listing(fake_server.entry(tiny_model("qwen3_vl"))))
    assert ask(Engine(settings), "far", user("Hi")).text == "A cat."
    assert environment["no_proxy"].startswith("intranet.invalid,")


def test_nothing_is_set_where_there_is_no_proxy(environment):
    exempt_loopback(Settings())
    assert "no_proxy" not in environment


def test_a_proxy_that_cannot_be_used_is_named_without_its_password(environment, capsys):
    environment["ALL_PROXY"] = "socks4://me:hunter2@127.0.0.1:1080"
    assert main(["serve"]) == 1
    said = capsys.readouterr().err
    assert "ALL_PROXY" in said
    assert "hunter2" not in said


@pytest.mark.parametrize("flags", [["--root-path", "https://example.invalid/vlm"], ["--root-path", "/vlm", "--share"]])
def test_a_root_path_that_cannot_work_is_refused(capsys, flags):
    with pytest.raises(SystemExit):
        main(["serve", *flags])
    assert "--root-path" in capsys.readouterr().err.splitlines()[-1]
