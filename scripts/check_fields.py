"""Measure how many fields a model gets right, and whether their order changes the values.

Usage: python scripts/check_fields.py TABLE ANSWERS [--model ID] [--budget N] [--4bit]
TABLE is a batch's table whose right answers are objects. Each file is asked for its fields in the table's order and in
reverse. The raw answers are added to the file ANSWERS, and those that it already holds are scored without a model.
"""

import argparse
import json
from collections import Counter
from pathlib import Path
from typing import Any

import vlmdemo
from vlmdemo.evals.batches.questions import BatchSpec, Question
from vlmdemo.evals.batches.reading.tables import read_table
from vlmdemo.evals.batches.reporting.standings import compute_wilson_interval
from vlmdemo.evals.scoring.objects import FieldScore, parse_object, score_fields


def get_answer(question: Question, names: list[str], arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the stored answer for these fields, after asking the model if there is none."""
    settings = {"model": arguments.model, "budget": arguments.budget, "four_bit": arguments.four_bit, "fields": names}
    asked = {"file": question.file, **settings}
    with arguments.answers.open("a+", encoding="utf-8") as file:
        file.seek(0)
        for line in map(json.loads, file):
            if line["asked"] == asked:
                return line["answer"]
        answer = vlmdemo.Chat(**settings).ask("", question.path)
        file.write(json.dumps({"asked": asked, "answer": answer}) + "\n")
    return answer


def summarize(files: list[list[FieldScore]]) -> str:
    """Return how often each field was right, and the share of all fields with its 95% interval."""
    right = Counter[str]()
    for scores in files:
        right.update({score["name"]: int(score["right"]) for score in scores})
    share = compute_wilson_interval([sum(score["right"] for score in scores) / len(scores) for scores in files])
    counts = ", ".join(f"{name} {count}" for name, count in right.items())
    return f"{counts} of {len(files)}; all fields {share.mean:.0%} ({share.low:.0%} to {share.high:.0%})"


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("table", type=Path)
    parser.add_argument("answers", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--budget", type=int, default=64)
    parser.add_argument("--4bit", dest="four_bit", action="store_true")
    arguments = parser.parse_args()

    scores: dict[str, list[list[FieldScore]]] = {"In order": [], "Reversed": []}
    incomplete = Counter[str]()
    for question in read_table(arguments.table, BatchSpec(prompts=("Extract the fields.",))).questions:
        expected = parse_object(question.expected[0])
        # The two orders follow each other, so that the picture is encoded once.
        for order, names in zip(scores, (list(expected), list(reversed(expected))), strict=True):
            answer = get_answer(question, names, arguments)
            scores[order].append(score_fields(json.dumps(answer["data"]), expected))
            incomplete[order] += answer["incomplete"]

    for order, files in scores.items():
        print(f"{order}: {summarize(files)}; {incomplete[order]} incomplete")
    pairs = [pair for files in zip(*scores.values(), strict=True) for pair in zip(*files, strict=True)]
    same = sum(first["given"] == second["given"] for first, second in pairs)
    print(f"The same value in both orders: {same} of {len(pairs)}")


if __name__ == "__main__":
    main()
