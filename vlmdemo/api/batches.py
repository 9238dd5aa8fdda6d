"""Set up a batch for `vlmdemo batch` and for `vlmdemo.batch()`, and summarize its columns for the latter."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vlmdemo.chat.column import Column, expand_sweep
from vlmdemo.core.errors import UserError
from vlmdemo.core.options import Options
from vlmdemo.evals.batches.questions import BatchSpec
from vlmdemo.evals.batches.reading.sources import read_source
from vlmdemo.evals.batches.reporting.conclusion import Evidence, list_verdicts
from vlmdemo.evals.batches.reporting.standings import Standing
from vlmdemo.evals.batches.running.batch import Batch, add_reference
from vlmdemo.evals.batches.storage.results import REPORT_HTML


def make_batch(
    source: Path, out: Path, columns: Sequence[Column], options: Options, arguments: Mapping[str, Any]
) -> Batch:
    """Read the questions from a folder or a table, and return a batch that has not run yet.

    `arguments` holds `sweep`, `prompts`, `task`, `metric`, `limit`, `encoding`, `map`, `files`, `label_format`,
    `date_order`, `judge`, `criteria`, `reference`, `title` and `note`.
    """
    if arguments["sweep"]:
        columns = [variant for column in columns for variant in expand_sweep(column)]
    spec = BatchSpec(
        prompts=arguments["prompts"],
        task=arguments["task"],
        metric=arguments["metric"],
        limit=arguments["limit"],
        encoding=arguments["encoding"],
        roles=_parse_role_map(arguments["map"]),
        files=Path(arguments["files"]).expanduser() if arguments["files"] else None,
        label_format=arguments["label_format"],
        date_order=arguments["date_order"],
        judge=arguments["judge"] or None,
        criteria=arguments["criteria"] or "",
        reference=arguments["reference"] or None,
        fields=options.fields,
        columns_have_prompts=all(column.prompt for column in add_reference(columns, arguments["reference"])),
    )
    questions, notes, _ = read_source(source, spec, out)
    return Batch(
        questions,
        list(columns),
        options,
        out=out,
        source=str(source),
        spec=spec,
        notes=notes,
        title=arguments["title"],
        note=arguments["note"],
    )


def _parse_role_map(role_map: Mapping[str, str] | Sequence[str] | None) -> dict[str, str]:
    """Return the heading for each role, from a mapping or from texts such as "prompt=Frage"."""
    if isinstance(role_map, Mapping):
        return dict(role_map)
    roles = {}
    for pair in role_map or ():
        role, equals_sign, heading = pair.partition("=")
        if not equals_sign:
            raise UserError(f"--map is {pair!r}; it must be ROLE=HEADING, such as prompt=Frage.")
        roles[role.strip()] = heading.strip()
    return roles


def make_batch_result(batch: Batch) -> dict[str, Any]:
    """Return what `vlmdemo.batch()` gives for a batch that has run."""
    standings = batch.standings
    evidence = batch.evidence
    verdicts = list_verdicts(standings, evidence)
    return {
        "verdict": "\n\n".join(verdict.text for verdict in verdicts),
        "winner": verdicts[0].winner,
        "judge": evidence.judge.to_record() if evidence.judge else None,
        "columns": [_make_standing_line(standing, evidence) for standing in standings],
        "results": batch.lines,
        "notes": batch.notes,
        "report": str(batch.out / REPORT_HTML),
    }


def _make_standing_line(standing: Standing, evidence: Evidence) -> dict[str, Any]:
    """Return a column's standing (its score and costs in the batch) as `vlmdemo.batch()` gives it in `columns`."""
    score = standing.score
    agreement = evidence.agreement.columns.get(standing.spec) if evidence.agreement else None
    return {
        "column": standing.spec,
        "correct": score.mean if score else None,  # From 0 to 1.
        "interval": [score.low, score.high] if score else None,
        "wins": evidence.count_wins(standing.spec),  # The pairs won by the user's votes, or else by the judge's.
        # With the reference column, from 0 to 1. It is None for that column itself, and for free text.
        "agreement": agreement.best_guess.mean if agreement else None,
        "agreement_interval": [agreement.best_guess.low, agreement.best_guess.high] if agreement else None,
        "fields": {name: right / count for name, (right, count) in standing.fields.items()},  # The share that is right.
        "seconds": standing.seconds,  # The mean for an answer.
        "visual_tokens": standing.visual_tokens,  # The mean for an answer.
        "prompt_tokens": standing.prompt_tokens,  # Likewise. A server counts these even where the others are unknown.
        "cost": standing.cost_per_thousand,  # In dollars, for a thousand answers.
        "failed": standing.failed,  # How many questions got no answer.
        "unsure": standing.unsure,  # How many answers are scored by the rule's best guess.
        "incomplete": standing.incomplete,  # How many JSON answers were cut short.
        # These three are None unless pages were converted to Markdown and had a reference.
        "lost_numbers": standing.lost_numbers,  # How many, on all pages.
        "invented_numbers": standing.invented_numbers,
        "table_score": standing.table_score,  # The mean over the pages whose reference has a table.
    }
