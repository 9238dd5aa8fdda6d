"""A report is sent to others, so it says what is missing and gives its reader no orders about the batch."""

import ast
import re
from pathlib import Path

import pytest

import vlmdemo.evals.batches

BATCHES = Path(vlmdemo.evals.batches.__file__).parent
# The offers are left out. In a file they are folded under a heading that says whom they are for.
WRITERS = [
    *(f"reporting/{name}.py" for name in ("verdict", "agreement_verdict", "document_verdict", "conclusion", "report")),
    *("reporting/judge_summary.py", "judging/checks.py", "preferences/voting.py"),
]
CHORES = "add|ask|check|choose|fix|grade|press|put|raise|read|rerun|run|set|start|try|vote"
ADDRESS = re.compile(rf"\byour?\b|(^|[.:] |, (and |but |or )?)({CHORES}) ", re.IGNORECASE)


def list_texts(path):
    """Return the strings in a module, without its docstrings."""
    nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    docstrings = [node.value for node in nodes if isinstance(node, ast.Expr)]
    constants = [node for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
    return [node.value for node in constants if isinstance(node.value, str)]


@pytest.mark.parametrize("name", WRITERS)
def test_no_verdict_addresses_the_author(name):
    assert [text for text in list_texts(BATCHES / name) if ADDRESS.search(text)] == []


def test_a_runs_warning_does_not_address_the_author(batch):
    batch.say("[100, 100, 500, 500]")
    batch.run("--task=detect", "--prompt=cat")
    report = Path("out/report.html").read_text(encoding="utf-8")
    (warning,) = [text for text in re.findall(r'<p class="warning">([^<]*)', report) if "box format" in text]
    assert not ADDRESS.search(warning)
