"""One answer as the page shows it, with its views."""
