"""Layouts, marks and attention to pictures and words: pure functions."""
