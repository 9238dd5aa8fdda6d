"""Grading as the page does it."""

import io
import json
import re
from pathlib import Path

from vlmdemo.evals.batches.grading import export_file, store_grades
from vlmdemo.evals.batches.storage.grades import make_answer_id
from vlmdemo.evals.batches.storage.results import ResultsFolder


def grade(line, **change):
    return store_grades(ResultsFolder(Path("out").resolve()), {make_answer_id(line): change})


def download(name):
    export_file(ResultsFolder(Path("out").resolve()), name, file := io.BytesIO())
    return file.getvalue()


def grades_in_report(page):
    """Return `right` for each cell of a report, row by row, as its script finds it."""
    blocks = dict(re.findall(r'id="(grades|rows)">([^<]*)<', page.decode()))
    grades, rows = json.loads(blocks["grades"]), json.loads(blocks["rows"])["rows"]
    return [grades.get(cell["id"], {}).get("right") for row in rows for cell in row["cells"]]
