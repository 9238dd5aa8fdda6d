"""Moving between tabs and between the items of the history."""
