"""The camera: a photo for the message box, and Live mode."""
