"""The base classes of the tabs."""
