"""Comparing models: scoring rules, batches over many files, and blind rounds with their ratings."""
