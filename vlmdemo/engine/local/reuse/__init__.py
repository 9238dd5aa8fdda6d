"""The caches of a loaded model, which let a request reuse the work of earlier ones.

Vision features are kept by content and layout, and KV caches by longest common prefix. Both are private to a visitor,
except for the bundled examples. They share the limit `cache_gb` (`VLMDEMO_CACHE_GB`), and leave with their model.
"""
