"""Moving between tabs and history items."""
