"""Carries answers and grades over from earlier runs in the same output folder.

A cell *claims* a stored answer that has its key and came from the same weights. The answers that no cell claims are
set aside in `earlier.jsonl`, where a later run can still claim them.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vlmdemo.chat.column import Column
from vlmdemo.evals.batches.running.cells import Cell
from vlmdemo.evals.batches.running.column_model import ColumnModel
from vlmdemo.evals.batches.running.served_model import ServedModel
from vlmdemo.evals.batches.storage.grades import Grade, GradeRecord, GradeStore, digest_answer, make_grade_record
from vlmdemo.evals.batches.storage.results import (
    EARLIER_JSONL,
    RESULTS_JSONL,
    Line,
    ResultsFolder,
    has_answer,
    is_loop,
)

# The fields that a line must have to come from a column's present weights: a `revision` for a model on this machine,
# or a `served_model` for one on a server. It is empty if nothing is known, and then any line will do.
WeightsFields = dict[str, str]


class _QuestionId(NamedTuple):
    """What was asked, whichever column it was put to."""

    file: str
    page: int | None
    prompt: str
    region: str | None
    task: str | None
    files: tuple[str, ...]  # Empty unless there are several.

    @classmethod
    def from_cell(cls, cell: Cell) -> "_QuestionId":
        question = cell.question
        region = str(question.region) if question.region else None
        return cls(question.file, cell.page, question.prompt, region, question.task, cell.files)

    @classmethod
    def from_line(cls, line: Line) -> "_QuestionId":
        files = tuple(line.get("files", ()))
        return cls(line["file"], line.get("page"), line["prompt"], line.get("asked_region"), line.get("task"), files)


class _GradedLine(NamedTuple):
    line: Line
    grade: Grade


class StoredAnswers:
    """All the answers that an output folder holds, and which of them this run has claimed."""

    def __init__(self, folder: ResultsFolder) -> None:
        self._folder = folder
        last_run_lines = folder.read_lines()
        self.last_run_column_specs = list(dict.fromkeys(line["column"] for line in last_run_lines))
        last_run_answers = [line for line in last_run_lines if has_answer(line)]
        # A release with the present Auto states `earlier_auto` in every line for which it matters.
        self._earlier_auto_keys = {line["key"] for line in last_run_lines if line.get("earlier_auto", True)}
        earlier_answers = {
            _identify_answer(line): line for line in folder.iter_lines(EARLIER_JSONL) if has_answer(line)
        }
        for line in last_run_answers:  # A crash while answers were being set aside leaves them in both files.
            earlier_answers.pop(_identify_answer(line), None)
        self.answers = [*earlier_answers.values(), *last_run_answers]  # The oldest comes first.
        self._claimed_ids: set[int] = set()  # Two lines may be equal, so they go by `id()`.

    @property
    def unclaimed(self) -> list[Line]:
        return [line for line in self.answers if id(line) not in self._claimed_ids]

    def began_under_earlier_auto(self, cells: Sequence[Cell], models: Mapping[Column, ColumnModel]) -> bool:
        """Tell whether the last run had one of these cells under the earlier Auto (see `column_model`).

        That then holds for every column, since models take turns, and one of them may not have begun.
        """
        earlier_models = {column: model.pin_earlier_auto() for column, model in models.items()}
        return any(
            earlier_models[cell.column].compute_key(cell) in self._earlier_auto_keys
            for cell in cells
            if models[cell.column].must_read(cell)
        )

    def fill_in_served_model(self, model: ColumnModel, served: ServedModel) -> None:
        """Add `served_model` to those of a server's answers that were stored without it, so that they can be claimed.

        They are taken to come from the model that the settings ask the server for. If the server lists that name, this
        is the model that it serves now. If not, all that is known of it is the name.
        """
        server = model.column.server
        assert server
        assumed_identity = served.identity if served.is_listed else server.served_as
        for line in self._list_model_answers(model):
            if not line.get("served_model"):
                line["served_model"] = assumed_identity

    def identify_weights(self, model: ColumnModel, served: ServedModel | None) -> WeightsFields:
        """Return the weights that a stored answer must come from, to count as this model's.

        If the server is down or the model cannot be found, they are taken to be those of the model's latest answer.
        """
        if served:
            return {"served_model": served.identity}
        if model.checkpoint and model.checkpoint.revision:
            return {"revision": model.checkpoint.revision}
        answers = self._list_model_answers(model)
        latest_answer = answers[-1] if answers else {}
        # A column has no server once its name has left the settings, but its answers may still have come from one.
        names = ["served_model"] if model.column.server else ["revision", "served_model"]
        return {name: latest_answer[name] for name in names if latest_answer.get(name)}

    def claim(
        self,
        cells: Sequence[Cell],
        models: Mapping[Column, ColumnModel],
        weights: Mapping[Column, WeightsFields],
        accept_loops: bool,
    ) -> dict[Cell, Line]:
        """Return the stored answer for each cell that has one, preferring the newest. No answer goes to two cells.

        Without `accept_loops`, an answer that was stopped for repeating itself is not claimed. Its cell is then asked
        again, which is what a user wants who has turned that stop off.
        """
        newest_first = [line for line in reversed(self.answers) if accept_loops or not is_loop(line)]
        index = _AnswerIndex(newest_first)
        claimed: dict[Cell, Line] = {}
        # Two columns may come to the same key. Each takes its own answers before any takes another's.
        for own_answers_only in (True, False):
            for cell in cells:
                if cell in claimed:
                    continue
                candidates = index.find_candidates(cell, models[cell.column])
                if own_answers_only:
                    candidates = [line for line in candidates if _was_stored_for(line, cell)]
                line = self._claim_first(candidates, weights[cell.column])
                if line is not None:
                    claimed[cell] = line
        return claimed

    def write(self, lines: Sequence[Line]) -> None:
        """Make these lines the results, and move the unclaimed answers to `earlier.jsonl`."""
        unclaimed = self.unclaimed
        earlier_path = self._folder.path / EARLIER_JSONL
        if unclaimed or earlier_path.exists():
            self._folder.rewrite(EARLIER_JSONL, self.answers)  # All go there first, so that a crash midway loses none.
        self._folder.rewrite(RESULTS_JSONL, lines)
        if unclaimed:
            self._folder.rewrite(EARLIER_JSONL, unclaimed)
        else:
            earlier_path.unlink(missing_ok=True)

    def _list_model_answers(self, model: ColumnModel) -> list[Line]:
        model_id = model.checkpoint.id if model.checkpoint else model.column.model
        return [line for line in self.answers if line.get("model") == model_id or line["column"] == model.column.spec]

    def _claim_first(self, candidates: Sequence[Line], weights: WeightsFields) -> Line | None:
        """Claim and return the first candidate that is still free and comes from these weights."""
        for line in candidates:
            has_same_weights = all(line.get(name) == value for name, value in weights.items())
            if has_same_weights and id(line) not in self._claimed_ids:
                self._claimed_ids.add(id(line))
                return line
        return None


class _AnswerIndex:
    """Looks up the stored answers that could be a cell's. They come back in the order of `answers`."""

    def __init__(self, answers: Sequence[Line]) -> None:
        self._by_key: dict[str, list[Line]] = defaultdict(list)
        self._by_question: dict[_QuestionId, list[Line]] = defaultdict(list)
        for line in answers:
            self._by_key[line["key"]].append(line)
            self._by_question[_QuestionId.from_line(line)].append(line)

    def find_candidates(self, cell: Cell, model: ColumnModel) -> list[Line]:
        if model.checkpoint:
            return self._by_key.get(cell.key, [])
        # The true key cannot be computed without the model, so go by what each line says of itself.
        return [
            line
            for line in self._by_question.get(_QuestionId.from_cell(cell), [])
            if line["column"] == cell.column.spec and model.has_same_file(line, cell) and model.has_same_options(line)
        ]


def _identify_answer(line: Line) -> tuple[object, ...]:
    """Return a value that is equal for two copies of one answer."""
    return tuple(line.get(name) for name in ("key", "revision", "served_model", "column", "asked_page", "text"))


def _was_stored_for(line: Line, cell: Cell) -> bool:
    """Tell whether the line was written for this very cell, and not for another with the same key."""
    return line["column"] == cell.column.spec and line.get("asked_page") == cell.question.page


def carry_grades_over(
    grades: GradeStore, stored: StoredAnswers, cells: Sequence[Cell], models: Mapping[Column, ColumnModel]
) -> None:
    """Let a grade follow its answer when a cell's settings, and so its key, have changed.

    Each grade is stored again under its cell's present key, and then applies if the answer comes out the same. This is
    done before any cell is asked, so that it holds however the run ends.
    """
    graded_by_question = _collect_graded_lines(grades, stored)
    predecessors = _find_predecessors([column.spec for column in models], stored)
    records = []
    for cell in cells:
        column_specs = (cell.column.spec, predecessors.get(cell.column.spec))
        latest_by_digest = {}
        for line, grade in graded_by_question.get(_QuestionId.from_cell(cell), ()):
            if line["column"] in column_specs and _has_same_input(line, cell, models[cell.column]):
                latest_by_digest[digest_answer(line)] = grade
        records += _make_missing_records(grades, cell, latest_by_digest)
    grades.add(records)


def _collect_graded_lines(grades: GradeStore, stored: StoredAnswers) -> dict[_QuestionId, list[_GradedLine]]:
    """Return the stored answers that have a grade, by their question, with the oldest grade first."""
    graded_by_question = defaultdict(list)
    for line in stored.answers:
        if not grades.was_cell_graded(line["key"]):
            continue
        grade = grades.find(line["key"], line["column"], digest_answer(line))
        if grade is not None:
            graded_by_question[_QuestionId.from_line(line)].append(_GradedLine(line, grade))
    for graded_lines in graded_by_question.values():
        graded_lines.sort(key=lambda graded: graded.grade.sequence)
    return graded_by_question


def _make_missing_records(grades: GradeStore, cell: Cell, grades_by_digest: Mapping[str, Grade]) -> list[GradeRecord]:
    """Return a record for each of these grades, unless the cell already has the same or a newer one."""
    question = cell.question
    cell_fields = {"key": cell.key, "file": question.file, "prompt": question.prompt, "column": cell.column.spec}
    records = []
    for answer_digest, grade in grades_by_digest.items():
        present = grades.find_in_column(cell.key, cell.column.spec, answer_digest) or Grade()
        is_newer = grade.sequence > present.sequence
        is_different = (grade.right, grade.note, grade.fields) != (present.right, present.note, present.fields)
        if is_newer and is_different:
            records.append(make_grade_record(cell_fields, answer_digest, grade))
    return records


def _has_same_input(line: Line, cell: Cell, model: ColumnModel) -> bool:
    """Tell whether a stored answer had the cell's prompt template, system prompt and file.

    The same words may be right for one picture or instruction, and wrong for another.
    """
    options = model.options.to_stored()  # A line stores the prompt template as `wording`.
    has_same_prompts = all(line.get(name, "") == options[name] for name in ("wording", "system"))
    return has_same_prompts and model.has_same_file(line, cell)


def _find_predecessors(column_specs: Sequence[str], stored: StoredAnswers) -> dict[str, str]:
    """Return, by the spec of each new column, the spec of the column that it replaces.

    A new column replaces one of the same model that has left the batch: the user has changed that column's settings.
    """
    newest_first = [*stored.last_run_column_specs, *(line["column"] for line in reversed(stored.answers))]
    removed_specs = [spec for spec in dict.fromkeys(newest_first) if spec not in column_specs]
    new_specs = [spec for spec in column_specs if spec not in stored.last_run_column_specs]
    predecessors = {}
    for new_spec in new_specs:
        same_model = [spec for spec in removed_specs if _get_model_name(spec) == _get_model_name(new_spec)]
        if same_model:
            predecessors[new_spec] = same_model[0]
            removed_specs.remove(same_model[0])
    return predecessors


def _get_model_name(column_spec: str) -> str:
    return column_spec.partition(",")[0]
