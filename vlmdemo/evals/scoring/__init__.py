"""Scores a model's reply against the expected answer, by rules. Nothing here runs a model or reads a file.

`scorer.score_answer` is the entry point. A rule finds an answer right or wrong, and says whether it is sure of that.

- Boxes and points go to `places`, and a JSON object to `objects`, which compares it field by field.
- A single value goes to `values`. Its kind (`choices`, `dates`, `numbers` or `phrases`) finds the *mentions* of such
  values in a sentence, and `judging` decides from them, in the same way for every kind.
- `metrics` has the benchmarks' own scores, which can take the place of all these rules.
"""
