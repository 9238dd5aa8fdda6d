"""What several tabs share. A component’s HTML, script and style lie beside its module."""
