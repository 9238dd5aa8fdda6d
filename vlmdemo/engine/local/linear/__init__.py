"""Replacements for torch's linear layer that are smaller, faster, or both."""
