import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


def cudnn_attention(q, k, v, causal):
    """Gives (out, None), as the checks expect a pair."""
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        heads_first = (tensor.transpose(1, 2) for tensor in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=causal).transpose(1, 2), None


def error_ratio(ours, theirs, exact):
    return ((ours.double() - exact).norm() / (theirs.double() - exact).norm()).item()
