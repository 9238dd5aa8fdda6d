"""Linear layers in place of torch's own: smaller, faster, or both."""
