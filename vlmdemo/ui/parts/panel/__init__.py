"""The panel, which shows HTML from the server and reports the use of its controls."""
