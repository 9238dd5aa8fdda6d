"""`vlmdemo bench`: times vlmdemo against transformers' `generate`, and perhaps against a server.

`ours`, `baseline` and `peer` are the three *sides*. Each is given the same work, and returns its samples by name.
`video` and `pruning` each take both sides of one further measure.

vlmdemo runs with the budget "released", which tiles an input as the model's own processor does for the baseline.
"""
