"""Other libraries' interfaces, computed by onchip."""
