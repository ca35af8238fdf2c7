"""`onchip explain`."""
