"""Blind votes, ratings, and how far two answers agree."""
