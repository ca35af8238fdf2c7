"""Runs attention on the tensors of a file."""
