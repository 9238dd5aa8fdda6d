"""Many files in several columns: tables, the run, results, scores and the report."""
