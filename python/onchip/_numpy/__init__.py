"""Everything that is particular to NumPy arrays."""
