"""Blind rounds, in which a person votes between answers without knowing which model gave each.

`blind` shuffles the columns. `votes` stores each vote, and `ratings` ranks the models by them. `word_diff` shows where
two answers differ.
"""
