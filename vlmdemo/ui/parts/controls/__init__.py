"""The controls for a request's options, and the editor of columns."""
