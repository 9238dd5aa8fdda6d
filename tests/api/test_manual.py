"""The examples in the docs, run as they are written."""

import json
import re
import subprocess
import sys

import pytest

from tests.serving import serving
from tests.support import ROOT
from vlmdemo.cli.arguments import parse_arguments
from vlmdemo.core.settings import load_settings


def examples(language):
    pages = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    return [code for page in pages for code in re.findall(f"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


def run(code):
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.weights
@pytest.mark.parametrize("code", examples("python"), ids=range(len(examples("python"))))
def test_a_python_example_sees_the_cat(code, tmp_path):
    if "127.0.0.1:7860" in code:
        with serving(tmp_path / "log") as address:
            printed = run(code.replace("http://127.0.0.1:7860", address))
    else:
        printed = run(code)
    assert "cat" in printed.lower()


@pytest.mark.parametrize("text", examples("toml"), ids=range(len(examples("toml"))))
def test_a_settings_example_is_valid(text, tmp_path):
    (tmp_path / "example.toml").write_text(text)
    assert load_settings(tmp_path / "example.toml").listed


def test_the_notebooks_commands_are_valid(monkeypatch):
    monkeypatch.chdir(ROOT)
    cells = json.loads((ROOT / "notebooks" / "colab.ipynb").read_text())["cells"]
    commands = [line for cell in cells for line in cell["source"] if line.startswith("!vlmdemo ")]
    (doctor, _), (serve, settings) = (
        parse_arguments(line.replace("vlmdemo-source/", "").split()[1:]) for line in commands
    )
    assert doctor.command == "doctor"
    assert serve.command == "serve"
    assert settings.share is True
    assert len(settings.listed) == 3


def test_every_link_in_the_docs_leads_somewhere():
    def anchors(path):
        headings = re.findall(r"^#+ (.+)", path.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}

    broken = []
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]:
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, link))
    assert broken == []


def test_the_manual_stays_short():
    """To add to a full manual, cut something. Reasons and methods can go into docstrings."""
    words = sum(len(page.read_text(encoding="utf-8").split()) for page in (ROOT / "docs").glob("*.md"))
    assert 0 < words <= 17_000
