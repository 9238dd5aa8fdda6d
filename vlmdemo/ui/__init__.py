"""The web page, built with Gradio.

`app.py` puts it together from a folder for each tab, the components in `parts/` that the tabs share, and the routes
and guards in `server/`.
"""
