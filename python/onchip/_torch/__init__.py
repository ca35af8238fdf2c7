"""Everything that needs PyTorch. It is imported on the first call with a tensor."""
