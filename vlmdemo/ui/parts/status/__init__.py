"""The status line, which keeps the page in touch with the server."""
