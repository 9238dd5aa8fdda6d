"""The Tiles tab."""
