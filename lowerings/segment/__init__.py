"""Kernels that loop over the rows of each sequence."""
