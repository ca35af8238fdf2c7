"""Measures the memory and the tensor cores of a GPU."""
