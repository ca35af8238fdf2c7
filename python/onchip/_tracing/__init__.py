"""Turns score and mask functions into the form that the library takes. Its modules need PyTorch.

torch.compile runs all of this as it compiles, so it keeps to the Python that the oldest compiler can follow.
"""
