"""`onchip probe`: the experiments, what they found, and its tables and plot."""
