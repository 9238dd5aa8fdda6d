"""Scores a model's reply against the expected answer, by rules. Nothing here runs a model or reads a file.

`scorer.score_answer` is the entry point. The kind of the expected answer decides the rule:

- boxes and points: `places`;
- a JSON object: `objects`, which compares it field by field;
- a single value: `values`, which calls on `choices`, `dates`, `numbers` (with `amounts` and `number_words`) or `text`.

A reply often reasons at length, so the rules first look for its *final answer*, with the helpers in `final_answer`.
`metrics` has the benchmarks' own scores, which can take the place of all these rules.
"""
