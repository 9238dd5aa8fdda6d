"""Runs a batch. `batch.Batch.run` is the entry point, and goes through these steps:

1. `cells` opens the files, and makes a cell for each question and column.
2. `column_model` resolves each column's model, and gives each cell a key. `served_model` asks a server what it serves.
3. `resume` finds the cells that an earlier run has answered, and carries their grades over.
   `stored_marks` reads their marks again if the box format has changed.
4. `answering` asks the remaining cells, while `progress` estimates the time left.
"""
