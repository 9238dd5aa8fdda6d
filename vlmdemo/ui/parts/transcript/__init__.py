"""The conversation as the page shows it, with the examples of an empty one."""
