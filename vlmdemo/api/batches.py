"""A batch from a path, as the command and the Python function both set it up."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vlmdemo.chat.column import Column, expand_sweep
from vlmdemo.core.options import Options
from vlmdemo.evals.batches.questions import BatchSpec
from vlmdemo.evals.batches.reading.sources import read_source
from vlmdemo.evals.batches.reporting.standings import Standing
from vlmdemo.evals.batches.running.batch import Batch


def make_batch(source: Path, out: Path, columns: Sequence[Column], options: Options, given: Mapping[str, Any]) -> Batch:
    """`given` has the other arguments, by the names that both use."""
    columns = [each for column in columns for each in (expand_sweep(column) if given["sweep"] else [column])]
    asked = {name: given[name] for name in ("prompts", "task", "metric", "limit", "encoding")}
    spec = BatchSpec(fields=options.fields, columns_have_prompts=all(each.prompt for each in columns), **asked)
    questions, notes = read_source(source, spec, out)
    return Batch(questions, columns, options, out, str(source), spec, notes)


def standing_line(each: Standing) -> dict[str, Any]:
    correct = each.score
    return {
        "column": each.spec,
        "correct": correct and correct.mean,
        "interval": correct and [correct.low, correct.high],
        "fields": {name: right / count for name, (right, count) in each.fields.items()},
        "seconds": each.seconds,
        "visual_tokens": each.visual_tokens,
        "cost": each.cost,
        "failed": each.failed,
        "incomplete": each.incomplete,
    }
