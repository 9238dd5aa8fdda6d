"""The history: each visitor's chats, comparisons and batches, in memory and in the data folder.

- `item` defines an entry of the history, and `draft` the unsent messages that it holds.
- `history` keeps the items in memory, and locks and saves them as they change. The page uses only this.
- `store` is the SQLite database, `files` keeps the attached files, and `stored_state` is the JSON of an item's state.
"""
