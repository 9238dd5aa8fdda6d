"""Shows what a judge came to and how it was checked, as HTML for the report and as text for the terminal."""

from collections.abc import Mapping, Sequence
from html import escape

from vlmdemo.chat.column import Column, make_titles
from vlmdemo.core.units import format_money, plural
from vlmdemo.evals.batches.judging.checks import JudgedPair, Share, read_grade
from vlmdemo.evals.batches.judging.report import JudgeReport
from vlmdemo.evals.batches.storage.judgements import JUDGEMENTS_JSONL

_MAX_LISTED_PAIRS = 600
_NOTABLE_LONGER_SHARE = 0.8
_GRADE_WORDS = {True: "right", False: "wrong", None: "left open"}


def describe_judging(report: JudgeReport) -> str:
    """Return the judge's conclusion in a sentence or two."""
    docket = report.docket
    judge = f"The judge, {Column.parse(docket.judge).title},"
    if not report.checks.judged.total:
        reason = "no answer is unsure in a way that it can decide" if docket.has_labels else "no two answers differ"
        return f"{judge} was not asked, since {reason}."
    if not report.trusted:
        consequence = "changes no score" if docket.has_labels else "names no winner"
        return " ".join([f"{judge} is not trusted, and {consequence}.", *report.checks.failures])
    if docket.has_labels:
        unsure_count = len({pair.answer_id for pair in docket.pairs if pair.kind == "unsure"})
        return (
            f"{judge} passed its checks, and graded {len(report.rulings):,} of {plural(unsure_count, 'unsure answer')}."
        )
    if report.winner:
        return f"{judge} passed its checks, and prefers {_map_titles(report)[report.winner]} by more than chance."
    return f"{judge} passed its checks, but prefers no column to all the others by more than chance."


def list_judge_warnings(report: JudgeReport) -> list[str]:
    warnings = []
    titles = _map_titles(report)
    checks = report.checks
    if report.docket.own_columns:
        columns = "; ".join(titles[spec] for spec in report.docket.own_columns)
        warnings.append(f"The judge is also a contestant ({columns}), and a model tends to prefer its own answers.")
    unjudged_count = checks.judged.total - checks.judged.part
    if unjudged_count or report.docket.error:
        missing = plural(unjudged_count, "pair") if unjudged_count else "some controls"
        failure = f" The last failure was: {report.docket.error}" if report.docket.error else ""
        warnings.append(f"Not judged, and so not counted: {missing}. The next run asks again.{failure}")
    if report.winner and (checks.longer.fraction or 0) >= _NOTABLE_LONGER_SHARE:
        warnings.append(
            "The judge mostly chose the longer answer, though not for mere padding. Blind votes can test it."
        )
    return warnings


def format_judge_checks(report: JudgeReport) -> dict[str, str]:
    """Return the result of each check that could be made, by its label."""
    checks = report.checks
    shares = {
        "Same choice with the answers swapped": checks.consistent,
        "Chose the longer answer": checks.longer,
        "Chose an answer merely repeated": checks.padded,
        "Right where the grade is known": checks.known,
        "Agrees with the blind votes": checks.votes,
    }
    return {label: _format_share(share) for label, share in shares.items() if share.total}


def format_judge_summary(report: JudgeReport) -> str:
    """Return the checks, the ranking and the warnings as lines of text. They leave out `describe_judging`."""
    lines = [f"  {label}: {text}" for label, text in format_judge_checks(report).items()]
    lines += [f"  {title}: rating {rating}, won {won}" for title, rating, won in _list_ranking_rows(report)]
    return "\n".join(["The judge", *lines, *list_judge_warnings(report)] if lines else list_judge_warnings(report))


def render_judge_summary(report: JudgeReport | None) -> str:
    """Return the HTML of the judge's part of the summary, which is empty without a judge."""
    if report is None:
        return ""
    html = f"<h2>The judge</h2><p>{escape(describe_judging(report))}</p>"
    html += "".join(f'<p class="warning">{escape(warning)}</p>' for warning in list_judge_warnings(report))
    html += _render_table(("Column", "Judge's rating", "Pairs won"), _list_ranking_rows(report))
    html += _render_table(("Check", "Result"), list(format_judge_checks(report).items()))
    if report.calls:
        cost = "" if report.cost is None else f", which cost {format_money(report.cost)}"
        criteria = f" Criteria: {report.docket.criteria}" if report.docket.criteria else ""
        hint = f"{plural(len(report.calls), 'call')}{cost}. A choice counts only if both orders agree.{criteria}"
        html += f'<p class="hint">{escape(hint)}</p>{_render_reasons(report)}'
    return f'<section class="judge">{html}</section>'


def _list_ranking_rows(report: JudgeReport) -> list[tuple[str, str, str]]:
    """Return each column's title, rating and wins. An untrusted judge's order would mislead, so it has no rows."""
    if not (report.ranking and report.trusted):
        return []
    titles = _map_titles(report)
    return [
        (titles[row.spec], f"{row.rating:.0f} ± {row.margin:.0f}", str(Share(row.wins, row.games)))
        for row in report.ranking.rows
        if row.games
    ]


def _render_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return ""
    head = "".join(f'<th scope="col">{escape(heading)}</th>' for heading in headings)
    body = ""
    for heading, *texts in rows:
        cells = "".join(f"<td>{escape(text)}</td>" for text in texts)
        body += f'<tr><th scope="row">{escape(heading)}</th>{cells}</tr>'
    table = f'<table class="standings"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'
    return f'<div class="scrolls">{table}</div>'


def _render_reasons(report: JudgeReport) -> str:
    titles = _map_titles(report)
    asked = [judged for judged in report.pairs if judged.judgements]
    if not asked:
        return ""
    asked.sort(key=lambda judged: judged.pair.kind in ("columns", "unsure"), reverse=True)  # The controls go last.
    items = "".join(_render_reason(judged, titles) for judged in asked[:_MAX_LISTED_PAIRS])
    unlisted_count = len(asked) - _MAX_LISTED_PAIRS
    if unlisted_count > 0:
        items += f"<li>{JUDGEMENTS_JSONL} has {plural(unlisted_count, 'more pair')}.</li>"
    return f'<details class="reasons"><summary>The judge\'s reasons</summary><ul>{items}</ul></details>'


def _render_reason(judged: JudgedPair, titles: Mapping[str, str]) -> str:
    pair = judged.pair
    if pair.kind == "columns":
        names = [titles[spec] for spec in pair.columns]
    elif pair.kind == "padded":
        names = ["an answer", "the same, repeated"]
    else:
        names = [titles[pair.columns[0]] if pair.kind == "unsure" else f"a {pair.kind} answer", "the label"]
    if pair.kind in ("columns", "padded"):
        outcomes = {"first": f"chose {names[0]}", "second": f"chose {names[1]}", "split": "the orders disagree"}
        outcome = outcomes.get(judged.outcome, "a tie")
    else:
        outcome = _GRADE_WORDS[read_grade(judged)]
    control = "" if pair.kind in ("columns", "unsure") else "Control, "
    html = f"<b>{control}{escape(pair.label)}</b>: {escape(names[0])} against {escape(names[1])}: {escape(outcome)}."
    for name, judgement in zip(names, judged.judgements, strict=True):
        reason = f"With {name} first, it said “{judgement.choice}”: {judgement.reason}"
        html += f'<p class="hint" dir="auto">{escape(reason)}</p>'
    return f"<li>{html}</li>"


def _map_titles(report: JudgeReport) -> dict[str, str]:
    specs = report.docket.columns
    return dict(zip(specs, make_titles([Column.parse(spec) for spec in specs]), strict=True))


def _format_share(share: Share) -> str:
    return f"{share.fraction:.0%} ({share})"
