"""The ways in which models write boxes and points as plain numbers. Each is a prompt and a pure parser.

`table.py` lists the formats and chooses one for a model. `numeric.py` is their common base, and reads an answer with
the parsers in `json_entries.py` and `number_lists.py`.

A format that the user states only says how an answer is read. No prompt or batch key depends on it, so a correction
needs no new answer. An answer stores the name of its format, and any stated order and scale.
"""
