"""Conversations: columns, exchanges, saved files and the history. No Gradio and no HTML."""
