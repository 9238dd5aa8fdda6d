"""The message box, with its attachments, its task buttons and its drafts."""
