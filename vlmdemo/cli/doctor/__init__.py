"""Checks that this machine can run the models. Each gives a line for a bug report."""
