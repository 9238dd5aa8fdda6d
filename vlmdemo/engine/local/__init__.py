"""Models on this machine's own device."""
