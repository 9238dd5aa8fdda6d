"""Gathers a batch's converted pages into documents, which become the files `markdown/N/FILE.md` for column N."""

from collections import defaultdict
from collections.abc import Sequence

from vlmdemo.chat.column import Column
from vlmdemo.evals.batches.questions import Question
from vlmdemo.evals.batches.running.cells import Cell
from vlmdemo.evals.batches.storage.markdown_files import DocumentPage, build_markdown_file, name_markdown_files
from vlmdemo.evals.batches.storage.results import MARKDOWN_FOLDER

_Output = tuple[str, str, Column]  # A file's name, a prompt and a column.


def list_markdown_outputs(questions: Sequence[Question], columns: Sequence[Column]) -> list[str]:
    """Return the names of all the Markdown files that the batch may write."""
    return list(_name_outputs(questions, columns).values())


def build_markdown_outputs(
    questions: Sequence[Question], columns: Sequence[Column], cells: Sequence[Cell]
) -> dict[str, bytes]:
    """Return the content of each Markdown file by its name. A document that a column has not begun gets none."""
    names = _name_outputs(questions, columns)
    cells_by_name = defaultdict(list)
    for cell in cells:
        if cell.question.is_conversion:
            cells_by_name[names[cell.question.file, cell.question.prompt, cell.column]].append(cell)
    contents = {}
    for name, own_cells in cells_by_name.items():
        if any(cell.line for cell in own_cells):
            pages = [DocumentPage(cell.page, cell.line) for cell in own_cells]
            is_selection = all(cell.question.page and cell.page for cell in own_cells)
            contents[name] = build_markdown_file(pages, is_selection)
    return contents


def _name_outputs(questions: Sequence[Question], columns: Sequence[Column]) -> dict[_Output, str]:
    documents = dict.fromkeys((question.file, question.prompt) for question in questions if question.is_conversion)
    file_names = name_markdown_files([file for file, _ in documents])
    return {
        (file, prompt, column): f"{MARKDOWN_FOLDER}/{number}/{file_name}"
        for number, column in enumerate(columns, start=1)
        for (file, prompt), file_name in zip(documents, file_names, strict=True)
    }
