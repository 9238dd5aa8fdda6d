"""Running models: devices, memory, loading and the decode loop."""
