"""What the Python functions, the HTTP endpoints and the commands share, and the Python functions themselves."""
