"""A batch's questions from a folder, a file, a table or a page's uploads, and what to say before any work."""

import os
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from vlmdemo.core.errors import UserError
from vlmdemo.core.fields import field_names
from vlmdemo.core.units import plural
from vlmdemo.evals.batches.questions import BatchSpec, Question, QuestionSet
from vlmdemo.evals.batches.reading.file_lookup import make_upload_finder
from vlmdemo.evals.batches.reading.tables import read_table
from vlmdemo.evals.batches.storage.outputs import Outputs
from vlmdemo.evals.batches.storage.results import ResultsFolder
from vlmdemo.evals.scoring.metrics import LEAST_VQA_ANSWERS, METRICS
from vlmdemo.evals.scoring.objects import parse_object
from vlmdemo.families.request import TASKS, TASKS_WITH_OBJECT

DEFAULT_PROMPT = "Describe this in detail."
_TABLES = (".csv", ".tsv", ".xlsx", ".xls", ".jsonl", ".ndjson", ".json", ".parquet")
_NOT_MEDIA = (*_TABLES, ".txt", ".md", ".html", ".db", ".ini", ".xmp", ".aae", ".log")
_LARGEST_UPLOAD = 100e6


def is_table(path: Path) -> bool:
    return path.suffix.lower() in _TABLES


def read_source(source: Path, asking: BatchSpec, out: Path) -> QuestionSet:
    if source.is_dir():
        return _finished(_of_folder(source, asking, out), asking)
    if source.is_file() and _is_media(source.name):
        return _finished(_of_files([(source.name, source)], asking), asking)
    plan = read_table(source, asking)
    folders = {each.path.parent for each in plan.questions if each.path}
    near = [path for folder in sorted(folders) for path in sorted(folder.glob("[!.]*")) if path.is_file()]
    return _finished(_with_unused(plan, [path for path in near if _is_media(path.name) and path != source]), asking)


def read_uploads(files: Sequence[Path], asking: BatchSpec) -> QuestionSet:
    tables, media = list(filter(is_table, files)), [path for path in files if not is_table(path)]
    if len(tables) > 1:
        raise UserError(f"There are {len(tables)} tables ({', '.join(path.name for path in tables)}). Keep one.")
    if not tables:
        plan = _of_files(_numbered(media), asking)
    else:
        names = Counter(path.name for path in media)
        if twice := [name for name in names if names[name] > 1]:
            raise UserError(
                f"Several files are named {twice[0]}, so the table cannot tell them apart. Remove or rename one."
            )
        plan = _with_unused(read_table(tables[0], asking, make_upload_finder(media), _LARGEST_UPLOAD), media)
    if not (media or any(each.picture for each in plan.questions)):
        raise UserError("Add some images, documents or videos first, or use the example.")
    return _finished(plan, asking)


def _is_media(name: str) -> bool:
    """As far as its name tells."""
    return not name.lower().endswith(_NOT_MEDIA)


def _numbered(paths: Sequence[Path]) -> Iterator[tuple[str, Path]]:
    seen = Counter[str]()
    for path in paths:
        seen[path.name] += 1
        yield path.name + (f" ({seen[path.name]})" if seen[path.name] > 1 else ""), path


def _of_files(files: Iterable[tuple[str, Path]], asking: BatchSpec) -> QuestionSet:
    if asking.task in TASKS_WITH_OBJECT and not asking.prompts:
        raise UserError(f"{TASKS[asking.task or '']} needs an object. Give it as the prompt, such as: mugs")
    prompts = asking.prompts or ["" if asking.fields or asking.task else DEFAULT_PROMPT]
    return QuestionSet(
        [Question(name, path, prompt, task=asking.task) for name, path in files for prompt in prompts], []
    )


def _of_folder(folder: Path, asking: BatchSpec, out: Path) -> QuestionSet:
    """With its subfolders, less hidden files and the batch's own results."""
    paths = []
    for root, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name[0] != "." and Path(root, name).resolve() != out.resolve()]
        paths += [Path(root, name) for name in names if name[0] != "."]
    media = sorted((path.relative_to(folder).as_posix(), path) for path in paths if _is_media(path.name))
    if not media:
        raise UserError(f"{folder} holds no images, documents or videos. Name another folder, or a table.")
    metadata = [path for path in paths if path.stem == "metadata" and is_table(path)]
    if metadata and not asking.prompts:  # Hugging Face's imagefolder, which has one for each split
        with suppress(UserError):
            whole = QuestionSet([], [])
            for table in sorted(metadata):
                split, (questions, notes) = table.parent.relative_to(folder), read_table(table, asking)
                whole.questions.extend(
                    replace(each, file=(split / each.file).as_posix()) if each.path else each for each in questions
                )
                whole.notes.extend(note for note in notes if note not in whole.notes)
            return _with_unused(whole, [path for _, path in media])
    plan = _of_files(media, asking)
    if others := [path.relative_to(folder).as_posix() for path in sorted(paths) if not _is_media(path.name)]:
        plan.notes.append(f"Not used, being text or tables: {_some(others)}. To use a table, name it as the source.")
    return plan


def _with_unused(plan: QuestionSet, files: Sequence[Path]) -> QuestionSet:
    used = {each.path for each in plan.questions}
    if unused := [path.name for path in files if path not in used]:
        plan.notes.append(f"No row names {plural(len(unused), 'file')}: {_some(unused)}.")
    return plan


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4:,} more" if names[4:] else "")


def _finished(plan: QuestionSet, asking: BatchSpec) -> QuestionSet:
    questions, notes = plan
    if unused := [each for each in asking.prompts if not any(each in question.prompt for question in questions)]:
        notes.append(f"Every row has a prompt of its own, so {plural(len(unused), 'prompt')} will not be asked.")
    if (limit := asking.limit) and limit < (count := len(questions)):
        # One from each stretch, and not at a fixed step, which would meet only one class of rows that alternate.
        draw = random.Random(0)
        questions = [questions[draw.randrange(at * count // limit, (at + 1) * count // limit)] for at in range(limit)]
        notes.append(f"It takes an even sample of {limit:,} of the {count:,} questions.")
    if missing := list(dict.fromkeys(each.problem for each in questions if each.problem)):
        notes.append(f"{plural(len(missing), 'file')} cannot be found. The first: {missing[0]}")
    return QuestionSet(questions, notes + list(_scoring_notes(questions, asking)))


def _scoring_notes(questions: Sequence[Question], asking: BatchSpec) -> Iterator[str]:
    scored, count = [each for each in questions if each.expected], plural(len(questions), "question")
    if asking.metric == "vqa" and (few := [each for each in scored if len(each.expected) < LEAST_VQA_ANSWERS]):
        raise UserError(
            f"VQA accuracy needs the answers of several annotators, and {few[0].file} has {len(few[0].expected)}. "
            "Leave out the metric."
        )
    if not scored:
        yield f"Nothing will be scored: no right answer is given for the {count}."
        return
    by = f" by {METRICS[asking.metric][0]}" if asking.metric else ""
    yield f"{len(scored):,} of {count} will be scored{by}."
    if isinstance(shape := parse_object(scored[0].expected[0]), dict):
        asked = {name.casefold() for name in field_names(asking.fields)}
        if not asked:
            yield f"An object is expected. To hold the answers to it, give the fields {', '.join(shape)}."
        elif lacking := [name for name in shape if name.casefold() not in asked]:
            yield f"Expected, and not among the fields that the answers are held to: {', '.join(lacking)}."


def with_pictures(questions: Sequence[Question], out: Path) -> list[Question]:
    """Writes those that the table holds into the results' folder."""
    if pictures := {each.file: each.picture for each in questions if each.picture}:
        Outputs(ResultsFolder(out)).add_pictures(pictures)
    return [replace(each, path=out / each.file, picture=b"") if each.picture else each for each in questions]
