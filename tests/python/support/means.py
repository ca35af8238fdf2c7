"""Gradients for the tests of keys and values with a mean."""

import torch

import onchip
import reference
from checks import gradients, reference_options, relative_error
from onchip._arguments import Gradients, Inputs, Options
from onchip._torch.launch import backward
from problems import randn


def seeds_for(q, v):
    return {"out": randn(*q.shape[:-1], v.shape[-1], seed=1, device=q.device, dtype=q.dtype)}


def errors(q, k, v, seeds=None, wanted=("q", "k", "v", "bias"), **options):
    seeds = seeds or seeds_for(q, v)
    described = reference_options(q, k, options)
    exact = gradients(reference.attention, q.double(), k.double(), v.double(), seeds, wanted, **described)
    found = gradients(onchip.attention, q, k, v, seeds, wanted, return_lse=True, **options)
    return {name: relative_error(found[name], exact[name]) for name in found}


def d_q_by_shards(q, k, v, d_out, shards, **options):
    out, lse = onchip.attention(q, k, v, return_lse=True, **options)
    parts = {dtype: [torch.empty(q.shape, device=q.device) for _ in shards] for dtype in (q.dtype, torch.float32)}
    for dtype, d_qs in parts.items():
        for keys, d_q in zip(shards, d_qs, strict=True):
            inputs = Inputs(q, k[:, keys], v[:, keys])
            backward(inputs, Options(**options), out.to(dtype), lse, Gradients(d_out, d_q=d_q), shard=True)
    return parts[q.dtype], parts[torch.float32]
