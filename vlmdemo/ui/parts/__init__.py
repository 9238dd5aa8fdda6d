"""The components that the tabs share. Each folder holds one, with its Python, HTML, script and style."""
