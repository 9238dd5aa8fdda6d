"""Ranks a batch's columns by which of two answers was preferred, where there are no right answers to score by.

- `evidence` says how strongly the preferences between two columns speak for one of them, or against any difference.
- `ranking` rates all the columns, and decides whether there is a winner. A person's votes and a judge's both use it.
- `pairs` chooses the two answers to show next.
- `voting` stores a person's votes, and says where they stand.
"""
