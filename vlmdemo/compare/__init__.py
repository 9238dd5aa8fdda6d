"""Several models on the same questions: columns, votes, batches, scores, reports, and saved conversations."""
