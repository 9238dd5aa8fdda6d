"""The package, installed outside the checkout.

Its dependencies are borrowed from this environment, unless CLEAN_INSTALL is set: they are several gigabytes.
"""

import os
import re
import subprocess
import sys
import sysconfig
import venv

import httpx
import pytest
from gradio_client import Client, handle_file

from tests.serving import serving
from tests.support import CAT, ROOT


def install(source, folder):
    venv.create(folder)
    python, clean = folder / "bin" / "python", bool(os.environ.get("CLEAN_INSTALL"))
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", source]
    subprocess.run([*pip, *["--no-deps"] * (not clean)], check=True, cwd=folder)
    if not clean:  # a path that a .pth file adds is not searched for more of them, so the checkout stays unseen
        (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin" / "vlmdemo"


@pytest.mark.weights
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_installed_copy_serves_the_page_and_answers(kind, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    source = f"git+{ROOT.as_uri()}"
    if kind == "wheel":
        subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", tmp_path, ROOT], check=True)
        (source,) = tmp_path.glob("*.whl")
    elif not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    with serving(tmp_path / "log", python=install(source, tmp_path / "env"), program=(), cwd=tmp_path) as address:
        page = httpx.get(address).text
        (script,) = re.findall(r"bundled/\w+-page\.js", page)
        assert "#masthead" in httpx.get(f"{address}/{script}").text
        assert httpx.get(f"{address}/favicon.ico").status_code == 200
        assert len(set(re.findall(r"bundled/[\w.-]+\.jpg", page))) >= 6  # the examples' cards and the showcase
        (clip,) = (tmp_path / "env").glob("lib/*/site-packages/vlmdemo/assets/examples/ball.mp4")
        assert httpx.get(f"{address}/gradio_api/file={clip}").status_code == 200  # so it is this copy that runs
        client = Client(address, verbose=False, analytics_enabled=False)
        answer = client.predict(
            "What animal is this?", [handle_file(CAT)], budget="64", max_new_tokens=12, api_name="/chat"
        )
        client.close()
    assert "cat" in answer["text"].lower()
