"""The public functions: their signatures, their documentation, and the choice between NumPy and PyTorch."""
