"""Check a transcribed page against a reference, which is a text or the PDF's own text layer.

`words` splits both into comparable words, `alignment` pairs those, and `comparison` scores what is left over.
"""
