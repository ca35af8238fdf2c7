"""Times onchip beside other implementations of attention."""
