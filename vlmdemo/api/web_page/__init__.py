"""Writes a chat or a comparison as one HTML file that opens offline, for the page, `ask --html` and Python.

`page.py` puts the file together. All that it draws of an answer comes from the copy that `privacy.py` makes.
"""
