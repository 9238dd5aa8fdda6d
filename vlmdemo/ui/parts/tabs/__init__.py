"""The base classes of the tabs.

`ItemTab` shows one item of the history and dispatches its events, and the Batch tab builds on it directly.
`ConversationDisplay` adds the drawing of a conversation. `ConversationTab` adds the changes to it, and is the base of
the Chat and Compare tabs.
"""
