"""A conversation as JSON, for saved files and for the history: its schema, its writer and its reader."""
