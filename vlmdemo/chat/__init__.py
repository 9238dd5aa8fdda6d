"""Conversations: columns, exchanges and saved files. No Gradio and no HTML."""
