"""A batch's verdict and report."""
