"""Finds the *moments* of a clip, which are the spans in which a thing or an event shows. This is the task `when`.

The *scan* asks the model a yes-or-no question about evenly spaced frames. Each such answer is a *check*. Wherever two
neighbouring checks disagree there is an *edge*, which further checks narrow down by bisection.

`plan.py` says what a search will take, and `search.py` runs it. `frames.py` reads the frames, and `question.py` has the
words that go to the model and come back. `hits.py` says which frames of a moment are sure to show the thing.

Design decisions:

- A search is an answer like any other. `Engine.answer` runs it, so the page, the commands and batches have no loop for
  it. Each `Scan` event is the whole state so far. Records and scores read its moments, and never the answer's words.
- A check is an ordinary request about a `Picture` with a fixed identity, for one token that is held to yes or no
  (`Request.first_words`). So the scheduler, the caches and the servers need no code for it. On ZeroGPU, the whole
  search runs inside one call.
"""
