"""The viewers that show how a model tiled a picture, and the suggestions under them."""
