"""Which of a folder's stored answers a run takes for its cells, and which it sets aside."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from vlmdemo.chat.column import Column
from vlmdemo.evals.batches.running.column_model import Cell, Maker, ServedModel
from vlmdemo.evals.batches.storage.results import EARLIER_JSONL, RESULTS_JSONL, Line, ResultsFolder


def question_of_cell(cell: Cell) -> tuple[object, ...]:
    question = cell.question
    return question.file, cell.page, question.prompt, question.region and str(question.region), question.task


def question_of_line(line: Line) -> tuple[object, ...]:
    return line["file"], line.get("page"), line["prompt"], line.get("asked_region"), line.get("task")


class StoredAnswers:
    def __init__(self, results: ResultsFolder) -> None:
        self._results = results
        last = results.read_lines()
        self.last_columns = list(dict.fromkeys(line["column"] for line in last))
        last_answers = [line for line in last if "text" in line]
        # A crash while answers were being set aside leaves them in both files.
        earlier = {_identity(line): line for line in results.read(EARLIER_JSONL) if "text" in line}
        for line in last_answers:
            earlier.pop(_identity(line), None)
        self.answers = [*earlier.values(), *last_answers]  # oldest first
        self._taken: set[int] = set()

    @property
    def unused(self) -> list[Line]:
        return [line for line in self.answers if id(line) not in self._taken]

    def find_weights(self, maker: Maker, served: ServedModel | None) -> Line:
        """Return the `revision` or `served_model` that an answer must have, to count as this maker's.

        Where that cannot be found out now, it is the one of the model's latest answer.
        """
        column, checkpoint = maker.column, maker.checkpoint
        model = checkpoint.id if checkpoint else column.model
        own = [line for line in self.answers if line.get("model") == model or line["column"] == column.spec]
        if served and column.server:
            # An answer that does not name its served model is taken to come from the one that was asked for.
            assumed = served.identity if served.is_listed else column.server.served_as
            for line in own:
                line["served_model"] = line.get("served_model") or assumed
            return {"served_model": served.identity}
        if checkpoint and checkpoint.revision:
            return {"revision": checkpoint.revision}
        latest = own[-1] if own else {}
        names = ["served_model"] if column.server else ["revision", "served_model"]
        return {name: latest[name] for name in names if latest.get(name)}

    def take(
        self, cells: Sequence[Cell], makers: Mapping[Column, Maker], weights: Mapping[Column, Line], with_loops: bool
    ) -> dict[Cell, Line]:
        """Return the stored answer for each cell that has one. No answer goes to two cells."""
        usable = [line for line in reversed(self.answers) if with_loops or line["finish"] != "repeat"]
        by_key, by_question = _group(usable, lambda line: line["key"]), _group(usable, question_of_line)

        def candidates(cell: Cell) -> Iterable[Line]:
            maker = makers[cell.column]
            if maker.checkpoint:
                return by_key.get(cell.key, ())
            # A key cannot be made without the model, so go by what each line says of itself.
            lines = (line for line in by_question.get(question_of_cell(cell), ()) if line["column"] == cell.column.spec)
            return (line for line in lines if maker.saw_same_file(line, cell) and maker.fits_options(line))

        # Two columns may come to the same key. Each takes its own answers before any takes another's.
        found: dict[Cell, Line] = {}
        for only_own in (True, False):
            for cell in (cell for cell in cells if cell not in found):
                for line in candidates(cell):
                    is_own = line["column"] == cell.column.spec and line.get("asked_page") == cell.question.page
                    is_free = id(line) not in self._taken
                    if is_free and (is_own or not only_own) and weights[cell.column].items() <= line.items():
                        found[cell] = line
                        self._taken.add(id(line))
                        break
        return found

    def write(self, lines: Sequence[Line]) -> None:
        """Make these the results, and move the unused answers to `earlier.jsonl`. A crash midway loses none."""
        results, unused = self._results, self.unused
        earlier = results.folder / EARLIER_JSONL
        if unused or earlier.exists():
            results.rewrite(EARLIER_JSONL, self.answers)
        results.rewrite(RESULTS_JSONL, lines)
        if unused:
            results.rewrite(EARLIER_JSONL, unused)
        else:
            earlier.unlink(missing_ok=True)


def _identity(line: Line) -> tuple[object, ...]:
    return tuple(line.get(name) for name in ("key", "revision", "served_model", "column", "asked_page", "text"))


def _group(lines: Iterable[Line], key: Callable[[Line], object]) -> dict[object, list[Line]]:
    groups = defaultdict(list)
    for line in lines:
        groups[key(line)].append(line)
    return groups
