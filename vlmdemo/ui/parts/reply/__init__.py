"""A reply: one answer as the page shows it. `reply.py` puts it together from the other modules."""
