"""Reading a batch's questions."""
