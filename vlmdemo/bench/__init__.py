"""vlmdemo against plain `generate`."""
