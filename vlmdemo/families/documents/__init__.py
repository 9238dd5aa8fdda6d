"""Reads a model's transcription of a page into one structure, and writes that structure as Markdown."""
