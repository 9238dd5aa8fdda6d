"""The decode step: from the latest token of each sequence to the logits of its next one."""
