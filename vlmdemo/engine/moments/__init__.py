"""Finds the *moments* of a clip, which are the spans in which a thing or an event shows. This is the task `when`.

The *scan* asks the model a yes-or-no question about evenly spaced frames. Each such answer is a *check*. Wherever two
neighbouring checks disagree there is an *edge*, which further checks narrow down by bisection.

`plan.py` says what a search will take, and `search.py` runs it. `frames.py` reads the frames, and `question.py` has the
words that go to the model and come back.
"""
