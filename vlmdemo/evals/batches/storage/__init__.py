"""A batch's output folder."""
