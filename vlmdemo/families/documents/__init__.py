"""Reads a model's transcription of a page into one structure, and writes that structure as Markdown.

`parsing.py` recognises the format and gives a `Document`, from which the Markdown, the reading view and the scores all
come. Each `from_*.py` parses one kind of format. Markdown goes by way of HTML, with the rules in
`core/markdown_rules.py` that the chat uses too.
"""
