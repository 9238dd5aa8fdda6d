"""What Copy puts on the clipboard for a table's cell. The script runs in Node, on a stand-in for the page."""

import csv
import json
import subprocess
from pathlib import Path

import playwright
import pytest

from tests.support import ROOT
from vlmdemo.evals.batches.storage.results_csv import build_results_csv

NODE = Path(playwright.__file__).parent / "driver" / "node"  # Playwright brings its own
AMOUNTS = [
    "-",
    "-45",
    "-$45.00",
    "-€1.234,50",
    "-45,00 €",
    "+£3",
    "- 12.5 %",
    "-1 200",
    "-45.00 USD",
    "-RM 4.50",
    "-.5",
]
FORMULAS = [
    "=1+1",
    "@SUM(A1)",
    "-1+2",
    "-$A$1",
    "-A1",
    "-SUM(1)",
    "+cmd|' /C calc'!A0",
    "-2+3*B4",
    "\uff1d1+1",
    "-XFD1",
]

_PAGE = """
const listeners = {};
globalThis.addEventListener = (name, listener) => (listeners[name] = listener);
globalThis.removeEventListener = globalThis.setTimeout = () => {};
const clipboardData = { setData: (kind, text) => kind === "text/plain" && console.log(text) };
globalThis.document = {
  createElement: () => ({ insertRow: () => ({ insertCell: () => ({}) }) }),
  execCommand: () => listeners.copy({ preventDefault() {}, clipboardData }),
};
const cell = (textContent) => ({ cloneNode: () => ({ textContent, querySelectorAll: () => [] }) });
const table = { rows: JSON.parse(process.argv[2]).map((text) => ({ cells: [cell(text)] })) };
const parentNode = { querySelector: () => table, lastElementChild: {} };
const press = () => listeners.click({ target: { matches: () => true, parentNode, classList: { toggle() {} } } });
"""


def copied(cells):
    script = _PAGE + (ROOT / "vlmdemo/views/static/copy.js").read_text(encoding="utf-8") + "press();"
    command = [NODE, "-", json.dumps(cells)]
    return subprocess.run(command, input=script, capture_output=True, encoding="utf-8", check=True).stdout.splitlines()


def test_a_signed_amount_is_copied_as_it_is():
    assert copied(AMOUNTS) == AMOUNTS


@pytest.mark.parametrize("space", ["", " "])
def test_a_formula_is_copied_as_text(space):
    assert copied([space + each for each in FORMULAS]) == [f"'{space}{each}" for each in FORMULAS]


def test_the_results_csv_has_the_cells_that_copy_gives():
    cells = [*AMOUNTS, *FORMULAS]
    written = build_results_csv([{"text": each} for each in cells], ["answer"]).decode("utf-8-sig")
    _, *rows = csv.reader(written.splitlines())
    assert [text for (text,) in rows] == copied(cells)
