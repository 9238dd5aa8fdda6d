"""All that differs between models. Importing this package does not import torch."""
