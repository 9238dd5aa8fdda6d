"""Let a grade follow its answer when a cell's settings, and so its key, change."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from vlmdemo.chat.column import Column
from vlmdemo.evals.batches.running.column_model import Cell, Maker
from vlmdemo.evals.batches.running.resume import StoredAnswers, question_of_cell, question_of_line
from vlmdemo.evals.batches.storage.grades import Grade, Grades, digest_answer, make_record
from vlmdemo.evals.batches.storage.results import Line


def carry_grades(grades: Grades, stored: StoredAnswers, cells: Sequence[Cell], makers: Mapping[Column, Maker]) -> None:
    """Store each grade again under its cell's present key. It then applies if the answer comes out the same.

    This is done before any answer, so that it holds however the run ends.
    """
    graded: dict[object, list[tuple[Line, Grade]]] = defaultdict(list)
    for line in stored.answers:
        if line["key"] in grades and (grade := grades.find(line["key"], line["column"], digest_answer(line))):
            graded[question_of_line(line)].append((line, grade))
    replaced = _find_replaced_columns([column.spec for column in makers], stored)
    records = []
    for cell in cells:
        spec, latest = cell.column.spec, dict[str, Grade]()
        for line, grade in sorted(graded.get(question_of_cell(cell), ()), key=lambda pair: pair[1].number):
            if line["column"] in (spec, replaced.get(spec)) and _asks_the_same(line, cell, makers[cell.column]):
                latest[digest_answer(line)] = grade
        about = {"key": cell.key, "file": cell.question.file, "prompt": cell.question.prompt, "column": spec}
        for answer, grade in latest.items():
            own = grades.find_own(cell.key, spec, answer) or Grade()
            if own.number < grade.number and (own.right, own.note) != (grade.right, grade.note):
                records.append(make_record(about, answer, grade))
    grades.add(records)


def _asks_the_same(line: Line, cell: Cell, maker: Maker) -> bool:
    """The same words may be right for one picture or instruction, and wrong for another."""
    same_prompts = all(line.get(name, "") == maker.options.to_stored()[name] for name in ("wording", "system"))
    return same_prompts and maker.saw_same_file(line, cell)


def _find_replaced_columns(specs: Sequence[str], stored: StoredAnswers) -> dict[str, str]:
    """Pair each new column with one of the same model that has gone: that is a column whose settings were changed."""
    earlier = dict.fromkeys([*stored.last_columns, *(line["column"] for line in reversed(stored.answers))])
    gone = [spec for spec in earlier if spec not in specs]
    replaced = {}
    for spec in (spec for spec in specs if spec not in stored.last_columns):
        same_model = [old for old in gone if old.partition(",")[0] == spec.partition(",")[0]]
        if same_model:
            replaced[spec] = same_model[0]
            gone.remove(same_model[0])
    return replaced
