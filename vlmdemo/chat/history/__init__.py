"""A visitor's chats, comparisons and batches, in memory and in the data folder."""
