"""Layouts to pictures and words: pure functions."""
