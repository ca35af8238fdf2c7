"""On a CPU without its own kernels, SGLang imports this name from vLLM, and never calls it."""

rotary_embedding = None
