"""Reads a batch's questions from a folder, a single file, a table, or the files uploaded in the web app.

It also writes the notes that the user sees before any work: which files are unused, and what will be scored.
"""

import os
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from vlmdemo.core.errors import UserError
from vlmdemo.core.fields import explain_dropped_constraints, list_field_names
from vlmdemo.core.units import plural
from vlmdemo.evals.batches.questions import CONVERSION_TASK, SEARCH_TASK, BatchSpec, Question, QuestionSet
from vlmdemo.evals.batches.reading.file_lookup import TABLE_SUFFIXES, has_media_name, make_upload_finder
from vlmdemo.evals.batches.reading.headings import NoQuestionsError
from vlmdemo.evals.batches.reading.reference_files import attach_references, has_reference_name
from vlmdemo.evals.batches.reading.tables import read_table
from vlmdemo.evals.scoring.metrics import METRICS, MIN_VQA_ANSWERS
from vlmdemo.evals.scoring.objects import parse_object
from vlmdemo.families.request import TASKS, TASKS_WITH_OBJECT

DEFAULT_PROMPT = "Describe this in detail."

_MAX_UPLOADED_TABLE_BYTES = 100e6
_MAX_NAMES_IN_NOTE = 4


def is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES


def read_source(source: Path, spec: BatchSpec, out: Path) -> QuestionSet:
    """Return the questions for a folder, a media file or a table. `out` is the output folder, which is never input."""
    if spec.files and not spec.files.is_dir():
        raise UserError(f"{spec.files} is not a folder. Give --files the folder of the table's files.")
    if source.is_dir():
        question_set = _read_folder(source, spec, out)
    elif source.is_file() and has_media_name(source):
        question_set = _make_file_questions([(source.name, source)], spec)
    else:
        question_set = read_table(source, spec)
        neighbours = _list_neighbouring_media(question_set.questions)
        _note_unused_files(question_set, [path for path in neighbours if path != source])
    if question_set.table is None and (spec.roles or spec.files or spec.label_format):
        raise UserError(f"--map, --files and --label-format describe a table, and {source} is not read as one.")
    return _sample_and_describe(question_set._replace(questions=attach_references(question_set.questions)), spec)


def read_uploads(files: Sequence[Path], spec: BatchSpec) -> QuestionSet:
    """Return the questions for uploaded files. One of them may be a table, which can name only the others.

    A `.md` or `.txt` file is never an input. It may be the reference of one that is converted to Markdown.
    """
    tables = [path for path in files if is_table(path)]
    media = [path for path in files if not is_table(path) and not has_reference_name(path)]
    if len(tables) > 1:
        raise UserError(f"There are {len(tables)} tables ({', '.join(path.name for path in tables)}). Keep one.")
    if tables:
        _check_names_are_unique(media)
        question_set = read_table(tables[0], spec, make_upload_finder(media), _MAX_UPLOADED_TABLE_BYTES)
        _note_unused_files(question_set, media)
    else:
        question_set = _make_file_questions(_make_names_unique(media), spec)
    has_embedded_pictures = any(file.picture for question in question_set.questions for file in question.files)
    if not media and not has_embedded_pictures:
        raise UserError("Add some images, documents or videos first, or use the example.")
    questions = attach_references(question_set.questions, uploads=files)
    used = {question.reference.path for question in questions if question.reference}
    unused = [path.name for path in files if has_reference_name(path) and path not in used]
    if unused:
        question_set.notes.append(
            f"Not used: {_show_first_names(unused)}. A text file serves only as the reference for the task "
            f"{TASKS[CONVERSION_TASK]}, if it is named like its document and no table gives the text."
        )
    return _sample_and_describe(question_set._replace(questions=questions), spec)


def _check_names_are_unique(paths: Sequence[Path]) -> None:
    for name, count in Counter(path.name for path in paths).items():
        if count > 1:
            raise UserError(
                f"Several files are named {name}, so the table cannot tell them apart. Remove or rename one."
            )


def _make_names_unique(paths: Sequence[Path]) -> Iterator[tuple[str, Path]]:
    """Yield a name for each path, with the path. The second file that is called `a.png` becomes `a.png (2)`."""
    counts = Counter[str]()
    for path in paths:
        counts[path.name] += 1
        if counts[path.name] == 1:
            yield path.name, path
        else:
            yield f"{path.name} ({counts[path.name]})", path


def _make_file_questions(named_files: Iterable[tuple[str, Path]], spec: BatchSpec) -> QuestionSet:
    """Return a question for each file and each prompt, for when there is no table."""
    if spec.prompts:
        prompts = spec.prompts
    elif spec.task and spec.task in TASKS_WITH_OBJECT:
        raise UserError(f"{TASKS[spec.task]} needs an object. Give it as the prompt, such as: mugs")
    elif spec.fields or spec.task:
        prompts = [""]  # The fields or the task supply the words.
    else:
        prompts = [DEFAULT_PROMPT]
    questions = [Question(name, path, prompt, task=spec.task) for name, path in named_files for prompt in prompts]
    return QuestionSet(questions, notes=[])


def _read_folder(folder: Path, spec: BatchSpec, out: Path) -> QuestionSet:
    """Return the questions for a folder and its subfolders."""
    paths = _list_files(folder, skipped_folder=out)
    named_media = sorted((path.relative_to(folder).as_posix(), path) for path in paths if has_media_name(path))
    if not named_media:
        raise UserError(f"{folder} holds no images, documents or videos. Name another folder, or a table.")

    metadata_tables = sorted(path for path in paths if path.stem == "metadata" and is_table(path))
    notes = []
    if metadata_tables and not spec.prompts:
        try:
            question_set = _read_metadata_tables(folder, metadata_tables, spec)
        except NoQuestionsError as error:  # Such a file describes something else, or has only captions.
            notes.append(f"The folder is read without its metadata. {error}")
        else:
            _note_unused_files(question_set, [path for _, path in named_media])
            return question_set

    question_set = _make_file_questions(named_media, spec)
    question_set = question_set._replace(questions=attach_references(question_set.questions))
    question_set.notes.extend(notes)
    references = {question.reference.path for question in question_set.questions if question.reference}
    unused = [path for path in sorted(paths) if not has_media_name(path) and path not in references]
    skipped = [path.relative_to(folder).as_posix() for path in unused]
    if skipped:
        question_set.notes.append(
            f"Not used, being text, labels or tables: {_show_first_names(skipped)}. "
            "To use a table, name it as the source."
        )
    return question_set


def _list_files(folder: Path, skipped_folder: Path) -> list[Path]:
    """Return the files in a folder and its subfolders, linked ones included, without anything hidden."""
    top = folder.resolve()
    entered = {skipped_folder.resolve(), top, *top.parents}

    def should_enter(subfolder: Path) -> bool:
        target = subfolder.resolve()
        is_second_name = subfolder.is_symlink() and target.is_relative_to(top)
        if subfolder.name.startswith(".") or is_second_name or target in entered:  # Links can form a loop.
            return False
        entered.add(target)
        return True

    paths = []
    for root, subfolders, file_names in os.walk(folder, followlinks=True):
        # The walk enters only the subfolders that stay in this list.
        subfolders[:] = [name for name in sorted(subfolders) if should_enter(Path(root, name))]
        paths += [Path(root, name) for name in file_names if not name.startswith(".")]
    return paths


def _read_metadata_tables(folder: Path, tables: Sequence[Path], spec: BatchSpec) -> QuestionSet:
    """Read a folder in Hugging Face's imagefolder layout, which has a `metadata` table for each split."""
    questions: list[Question] = []
    notes: list[str] = []
    for table in tables:
        split_folder = table.parent.relative_to(folder)
        split = read_table(table, spec)
        for question in split.questions:
            if question.path:
                question = replace(question, file=(split_folder / question.file).as_posix())
            more_files = [
                file._replace(file=(split_folder / file.file).as_posix()) if file.path else file
                for file in question.more_files
            ]
            questions.append(replace(question, more_files=tuple(more_files)))
        for note in split.notes:
            if note not in notes:
                notes.append(note)
    return QuestionSet(questions, notes, split.table)


def _list_neighbouring_media(questions: Sequence[Question]) -> list[Path]:
    """Return the media files, hidden ones aside, of each folder that holds a question's file."""
    folders = {file.path.parent for question in questions for file in question.files if file.path}
    paths = []
    for folder in sorted(folders):
        paths += [path for path in sorted(folder.glob("[!.]*")) if path.is_file() and has_media_name(path)]
    return paths


def _note_unused_files(question_set: QuestionSet, files: Sequence[Path]) -> None:
    used = {file.path for question in question_set.questions for file in question.files}
    unused = [path.name for path in files if path not in used]
    if unused:
        question_set.notes.append(f"No row names {plural(len(unused), 'file')}: {_show_first_names(unused)}.")


def _show_first_names(names: Sequence[str]) -> str:
    listed = ", ".join(names[:_MAX_NAMES_IN_NOTE])
    if len(names) <= _MAX_NAMES_IN_NOTE:
        return listed
    return f"{listed} and {len(names) - _MAX_NAMES_IN_NOTE:,} more"


def _sample_and_describe(question_set: QuestionSet, spec: BatchSpec) -> QuestionSet:
    """Apply the spec's limit, and add the notes that apply to every kind of source."""
    questions, notes, table = question_set
    # A multiple-choice question has its hint and options around the prompt, so the two need not be equal.
    unasked = [prompt for prompt in spec.prompts if not any(prompt in question.prompt for question in questions)]
    if unasked:
        notes.append(f"Every row has a prompt of its own, so {plural(len(unasked), 'prompt')} will not be asked.")
    if spec.limit and spec.limit < len(questions):
        notes.append(f"It takes an even sample of {spec.limit:,} of the {len(questions):,} questions.")
        questions = _sample_evenly(questions, spec.limit)
    problems = list(dict.fromkeys(file.problem for question in questions for file in question.files if file.problem))
    if problems:
        notes.append(f"{plural(len(problems), 'file')} cannot be found. The first: {problems[0]}")
    if schema_note := explain_dropped_constraints(spec.fields):
        notes.append(schema_note)
    if spec.metric == "vqa":
        _check_vqa_answers(questions)
    return QuestionSet(questions, notes + _describe_scoring(questions, spec), table)


def _sample_evenly(questions: Sequence[Question], size: int) -> list[Question]:
    """Cut the questions into `size` equal stretches, and draw one from each. The draw is the same on every run.

    Taking every nth question instead would meet only one class in a table whose rows alternate between classes.
    """
    generator = random.Random(0)
    sample = []
    for stretch in range(size):
        start = stretch * len(questions) // size
        end = (stretch + 1) * len(questions) // size
        sample.append(questions[generator.randrange(start, end)])
    return sample


def _check_vqa_answers(questions: Sequence[Question]) -> None:
    for question in questions:
        if 0 < len(question.expected) < MIN_VQA_ANSWERS:
            raise UserError(
                f"VQA accuracy needs the answers of several annotators, and {question.file} has "
                f"{len(question.expected)}. Leave out the metric."
            )


def _describe_references(questions: Sequence[Question], spec: BatchSpec) -> str:
    """Return a note on what the converted pages will be held against."""
    reference_names = [question.reference.path.name for question in questions if question.reference]
    expected_count = sum(bool(question.expected) for question in questions)
    other_count = len(questions) - len(reference_names) - expected_count
    sources = []
    if expected_count:
        sources.append(f"the table's expected text for {plural(expected_count, 'row')}")
    if reference_names:
        names = _show_first_names(list(dict.fromkeys(reference_names)))
        sources.append(f"a file beside the input for {plural(len(reference_names), 'document')} ({names})")
    if other_count:
        sources.append(f"the PDF's own text for {plural(other_count, 'document')}. A page that has none is not scored")
    by_metric = f" by {METRICS[spec.metric].title}" if spec.metric else ""
    return f"Each page is converted alone, and scored{by_metric} against {', and '.join(sources)}."


def _describe_scoring(questions: Sequence[Question], spec: BatchSpec) -> list[str]:
    """Return notes that say how many questions will be scored, and which expected fields are not asked for."""
    if spec.task == CONVERSION_TASK:
        return [_describe_references(questions, spec)]
    scored = [question for question in questions if question.expected]
    all_questions = plural(len(questions), "question")
    if not scored:
        return [f"Nothing will be scored: no right answer is given for the {all_questions}."]
    by_metric = f" by {METRICS[spec.metric].title}" if spec.metric else ""
    if spec.task == SEARCH_TASK:
        by_metric = " by their overlap in time"
    notes = [f"{len(scored):,} of {all_questions} will be scored{by_metric}."]

    expected_object = parse_object(scored[0].expected[0])
    if not isinstance(expected_object, dict):
        return notes
    asked_fields = {name.casefold() for name in list_field_names(spec.fields)}
    unasked_fields = [name for name in expected_object if name.casefold() not in asked_fields]
    if not asked_fields:
        notes.append(f"An object is expected. To hold the answers to it, give the fields {', '.join(expected_object)}.")
    elif unasked_fields:
        notes.append(f"Expected, and not among the fields that the answers are held to: {', '.join(unasked_fields)}.")
    return notes
