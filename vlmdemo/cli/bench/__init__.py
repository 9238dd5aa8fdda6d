"""`vlmdemo bench`: times vlmdemo against transformers' `generate`, and perhaps against a server.

`ours`, `baseline` and `peer` are the three *sides*. Each is given the same work, and returns its samples by name.
`video` and `pruning` each take both sides of one further measure.

vlmdemo runs with the budget "released", which tiles an input as the model's own processor does for the baseline.

The work is one photo, `chelsea.png`, with 40 new tokens. Each side runs in a process of its own, in the same dtype and
with no kernels from the hub, and loading is not timed. Isaac has no baseline in transformers. To compare vlmdemo's own
`/v1` with these figures, ask it for the budget "released", since "auto" gives a CPU fewer crops.
"""
