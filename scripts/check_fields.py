"""Measure how many fields a model gets right, and whether their order changes the values.

Usage: python scripts/check_fields.py TABLE ANSWERS [--model ID] [--budget N] [--4bit]

TABLE is a batch's table whose right answers are objects. Each file is asked for its fields in the table's order and in
reverse. The raw answers are added to the file ANSWERS, and those that it already holds are scored without a model.

The manual's figures are for the company, date and total, in that order, of 24 receipts from ICDAR 2019 SROIE, on a CPU.
A company counts only if its whole name is right. With so few receipts, a share's 95% interval is up to 37 points wide.
"""

import argparse
import json
from collections import Counter
from pathlib import Path
from statistics import fmean
from typing import Any

import vlmdemo
from vlmdemo.evals.batches.questions import BatchSpec, Question
from vlmdemo.evals.batches.reading.tables import read_table
from vlmdemo.evals.batches.reporting.standings import compute_wilson_interval
from vlmdemo.evals.scoring.objects import FieldScore, parse_object, score_fields

FileScores = list[FieldScore]  # The scores of one file's fields.

IN_ORDER = "In order"
REVERSED = "Reversed"


def load_or_ask(question: Question, field_names: list[str], arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the stored answer for these fields. If there is none, ask the model and store its answer."""
    chat_options = {
        "model": arguments.model,
        "budget": arguments.budget,
        "four_bit": arguments.four_bit,
        "fields": field_names,
    }
    request = {"file": question.file, **chat_options}
    with arguments.answers.open("a+", encoding="utf-8") as file:
        file.seek(0)
        for line in file:
            record = json.loads(line)
            if record["asked"] == request:
                return record["answer"]
        answer = vlmdemo.Chat(**chat_options).ask("", question.path)
        file.write(json.dumps({"asked": request, "answer": answer}) + "\n")
    return answer


def summarize(files: list[FileScores]) -> str:
    """Return how often each field was right, and the share of all fields with its 95% interval."""
    right_counts = Counter[str]()
    shares_right = []
    for scores in files:
        right_counts.update({score["name"]: int(score["right"]) for score in scores})
        shares_right.append(fmean(score["right"] for score in scores))
    share = compute_wilson_interval(shares_right)
    counts = ", ".join(f"{name} {count}" for name, count in right_counts.items())
    return f"{counts} of {len(files)}; all fields {share.mean:.0%} ({share.low:.0%} to {share.high:.0%})"


def compare_orders(files_in_order: list[FileScores], files_reversed: list[FileScores]) -> str:
    """Return a sentence on how many fields got the same value in both orders."""
    same_count = 0
    field_count = 0
    for scores_in_order, scores_reversed in zip(files_in_order, files_reversed, strict=True):
        for first, second in zip(scores_in_order, scores_reversed, strict=True):
            field_count += 1
            if first["given"] == second["given"]:
                same_count += 1
    return f"The same value in both orders: {same_count} of {field_count}"


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("table", type=Path)
    parser.add_argument("answers", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--budget", type=int, default=64)
    parser.add_argument("--4bit", dest="four_bit", action="store_true")
    arguments = parser.parse_args()

    questions = read_table(arguments.table, BatchSpec(prompts=("Extract the fields.",))).questions
    files_by_order: dict[str, list[FileScores]] = {IN_ORDER: [], REVERSED: []}
    incomplete_counts = Counter[str]()
    for question in questions:
        expected = parse_object(question.expected[0])
        names_by_order = {IN_ORDER: list(expected), REVERSED: list(reversed(expected))}
        # The two orders follow each other, so that the picture is encoded once.
        for order, field_names in names_by_order.items():
            answer = load_or_ask(question, field_names, arguments)
            files_by_order[order].append(score_fields(json.dumps(answer["data"]), expected))
            if answer["incomplete"]:
                incomplete_counts[order] += 1

    for order, files in files_by_order.items():
        print(f"{order}: {summarize(files)}; {incomplete_counts[order]} incomplete")
    print(compare_orders(files_by_order[IN_ORDER], files_by_order[REVERSED]))


if __name__ == "__main__":
    main()
