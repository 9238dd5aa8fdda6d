"""The caches of a loaded model, which let a request reuse the work of earlier ones."""
