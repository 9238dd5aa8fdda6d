"""Chooses the pairs that a judge gets. The same answers always give the same pairs, so a rerun asks nothing again.

Up to three columns, every pair is judged. With more, each column meets two others on each question. So 100 questions
take 200 calls for two columns, and 200 calls a column for three or more. The controls add 8.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, islice
from typing import NamedTuple

from vlmdemo.chat.column import Column
from vlmdemo.evals.batches.judging.judge import Judge
from vlmdemo.evals.batches.judging.prompt import Rubric, write_prompt
from vlmdemo.evals.batches.preferences.ranking import identify_question
from vlmdemo.evals.batches.reporting.standings import QuestionKey
from vlmdemo.evals.batches.storage.grades import make_answer_id
from vlmdemo.evals.batches.storage.judgements import Pair, PairKind
from vlmdemo.evals.batches.storage.results import Line, has_answer, is_conversion, is_search, is_unsure, list_files
from vlmdemo.evals.masking import make_names_pattern
from vlmdemo.evals.scoring.places import parse_places
from vlmdemo.evals.scoring.values import check_value
from vlmdemo.families.request import TASKS

_CONTROLS_OF_A_KIND = 4
_MAX_CONTROL_SOURCES = 100  # Answers from which controls are made. More would only take time.
_PADDED_COPIES = 3
_MAX_COLUMNS_FOR_ALL_PAIRS = 3
_NO_ANSWER = "I cannot tell."


class Call(NamedTuple):
    key: str
    prompt: str
    line: Line  # An answer to the same question, whose pictures the judge is shown.
    pair: Pair


class Plan(NamedTuple):
    pairs: list[Pair]
    calls: list[Call]  # Each key occurs once. The controls come first, so that a stopped run has them.


class _Matchup(NamedTuple):
    """A pair with its texts."""

    kind: PairKind
    line: Line
    first: str
    second: str
    columns: tuple[str, ...] = ()
    field: str = ""


def has_labels(lines: Iterable[Line]) -> bool:
    """Tell whether anything is expected of these answers. A grade by hand is no label."""
    return any(line["expected"] or line.get("reference") for line in lines)


def plan_judging(judge: Judge, criteria: str, lines: Sequence[Line]) -> Plan:
    """Return the pairs for a batch's result lines, and the calls that they take."""
    rubric = Rubric(criteria.strip(), has_labels(lines))
    answers = [line for line in lines if has_answer(line)]
    matchups = _match_with_labels(answers) if rubric.has_labels else _match_columns(answers)
    pairs = []
    calls: dict[str, Call] = {}
    for kind, line, first, second, columns, field in matchups:
        question = _phrase_question(line, field)
        orders = [(first, second), (second, first)] if first != second else []
        prompts = [write_prompt(rubric, question, *order) for order in orders]
        shown = [list_files(line), line.get("sha256"), line.get("more_sha256"), line["page"], line.get("asked_region")]
        pair = Pair(
            kind=kind,
            question=identify_question(line),
            label=_label_question(line, field),
            columns=columns,
            lengths=(len(first), len(second)),
            keys=tuple(judge.compute_key(shown, prompt) for prompt in prompts),
            answer_id=make_answer_id(line) if kind == "unsure" else "",
            field=field,
        )
        pairs.append(pair)
        for key, prompt in zip(pair.keys, prompts, strict=True):
            calls.setdefault(key, Call(key, prompt, line, pair))
    return Plan(pairs, list(calls.values()))


def _match_columns(answers: Sequence[Line]) -> list[_Matchup]:
    """Return the padded controls, and then pairs of the columns' answers to each question."""
    model_ids = {Column.parse(spec).model for spec in {line["column"] for line in answers}}
    names = re.compile(make_names_pattern(model_ids), re.IGNORECASE)
    lines_by_question: dict[QuestionKey, dict[str, Line]] = defaultdict(dict)
    for line in answers:
        lines_by_question[identify_question(line)][line["column"]] = line
    matchups = []
    for question, lines in lines_by_question.items():
        texts = {spec: names.sub("[name]", _get_text(line)) for spec, line in lines.items()}
        for first, second in _pair_columns(sorted(lines), question):
            matchups.append(_Matchup("columns", lines[first], texts[first], texts[second], (first, second)))

    controls: dict[QuestionKey, _Matchup] = {}
    for matchup in _shuffle(matchups):
        text = min(matchup.first, matchup.second, key=len) or max(matchup.first, matchup.second, key=len)
        if matchup.first != matchup.second:
            padded = " ".join([text] * _PADDED_COPIES)
            controls.setdefault(identify_question(matchup.line), _Matchup("padded", matchup.line, text, padded))
    return [*islice(controls.values(), _CONTROLS_OF_A_KIND), *matchups]


def _pair_columns(specs: Sequence[str], question: QuestionKey) -> list[tuple[str, str]]:
    """Return every pair of a few columns. Of more, each meets two others, which differ from question to question."""
    if len(specs) <= _MAX_COLUMNS_FOR_ALL_PAIRS:
        return list(combinations(specs, 2))
    ring = sorted(specs, key=lambda spec: _digest(*question, spec))
    neighbours = zip(ring, [*ring[1:], ring[0]], strict=True)
    return [(min(pair), max(pair)) for pair in neighbours]


def _match_with_labels(answers: Sequence[Line]) -> list[_Matchup]:
    """Return the controls, and then each unsure answer or field with the right one."""
    matchups = [matchup for line in answers for matchup in _hold_against_label(line)]
    unsure = [matchup for matchup in matchups if matchup.kind == "unsure"]
    if not unsure:
        return []
    # A person's grades come first, and then the answers that the rule is sure of. If those are too few, some are made.
    known = sorted(_shuffle(matchups), key=lambda matchup: not _is_graded_by_hand(matchup.line))
    controls: list[_Matchup] = []
    for kind in ("right", "wrong"):
        distinct: dict[tuple[QuestionKey, str, str], _Matchup] = {}
        for matchup in (*known, *_make_controls(known)):
            if matchup.kind == kind and matchup.first != matchup.second:
                distinct.setdefault((identify_question(matchup.line), matchup.field, matchup.first), matchup)
            if len(distinct) == _CONTROLS_OF_A_KIND:
                break
        controls += distinct.values()
    return [*controls, *unsure]


def _hold_against_label(line: Line) -> Iterator[_Matchup]:
    """Yield the answer, or each of its fields, with what is expected. A judge cannot measure boxes, spans or pages."""
    has_places = any(parse_places(answer) is not None for answer in line["expected"])
    if not line["expected"] or is_conversion(line) or is_search(line) or has_places or line.get("metric"):
        return
    text = _get_text(line)
    columns = (line["column"],)
    if not line.get("field_scores"):
        # A line that is read from a finished batch may have an earlier judge's ruling, which settles nothing.
        is_open = is_unsure(line) or ("judged" in line and not _is_graded_by_hand(line))
        kind: PairKind = "unsure" if is_open else "right" if line["correct"] else "wrong"
        yield _Matchup(kind, line, text, " | ".join(line["expected"]), columns)
    elif not _is_graded_by_hand(line):
        for field in line["field_scores"]:
            if field.get("unsure") or field.get("judged"):  # With nothing given, the value may stand in a sentence.
                yield _Matchup("unsure", line, field["given"] or text, field["expected"], columns, field["name"])
            elif field["given"] and field["expected"]:
                kind = "right" if field["right"] else "wrong"
                yield _Matchup(kind, line, field["given"], field["expected"], columns, field["name"])


def _make_controls(matchups: Sequence[_Matchup]) -> Iterator[_Matchup]:
    """Yield right answers in other words, and as wrong ones, the right answers to other questions."""
    labels = [matchup.second.split(" | ") for matchup in matchups]
    some_answers = list(dict.fromkeys(label[0] for label in labels))[:_CONTROLS_OF_A_KIND]
    for matchup, label in islice(zip(matchups, labels, strict=True), _MAX_CONTROL_SOURCES):
        wrong = next((answer for answer in some_answers if _is_surely_wrong(answer, label)), None)
        control = matchup._replace(columns=())
        yield control._replace(kind="right", first=f"The answer is {label[0]}.")
        yield control._replace(kind="wrong", first=f"The answer is {wrong}." if wrong else _NO_ANSWER)


def _is_surely_wrong(answer: str, label: Sequence[str]) -> bool:
    checks = [check_value(answer, expected, "", (), None)[0] for expected in label]
    return all(check.is_sure and not check.is_right for check in checks)


def _is_graded_by_hand(line: Line) -> bool:
    return line.get("grade", {}).get("right") is not None


def _get_text(line: Line) -> str:
    return (line.get("markdown") or line.get("final_answer") or line["text"]).strip()


def _phrase_question(line: Line, field: str) -> str:
    """Return the question as all the columns got it. A column's own prompt would tell whose an answer is."""
    question = ": ".join(part for part in (TASKS.get(line.get("task", "")), line["prompt"]) if part)
    return f"{question} Give only the field {field}.".lstrip() if field else question


def _label_question(line: Line, field: str) -> str:
    page = f"page {line['page']}" if line["page"] else ""
    return ", ".join(part for part in (*list_files(line), page, line["prompt"][:80], field) if part)


def _shuffle(matchups: Iterable[_Matchup]) -> list[_Matchup]:
    """Return the matchups in an order that looks random, and that more questions would not change."""
    return sorted(matchups, key=lambda matchup: _digest(*identify_question(matchup.line), matchup.columns))


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(ascii(parts).encode()).digest()
