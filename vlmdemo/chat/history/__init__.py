"""The history: each visitor's chats, comparisons and batches, in memory and in the data folder.

- `item` defines an entry of the history, and `draft` the unsent messages that it holds.
- `history` keeps the items in memory, and locks and saves them as they change. The page uses only this.
- `store` is the SQLite database, `files` keeps the attached files, and `stored_state` is the JSON of an item's state.

An item changes inside one context. `History.change_content` locks it, against other servers too, takes in what they
stored, and stores it however the block ends. `History.change_state` does the same for controls and drafts, which may
change during an answer.
"""
