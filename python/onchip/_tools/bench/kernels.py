"""Compiles the kernels of many cases side by side, where their first calls would do so in turn."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from onchip._precompile import precompile, precompile_paged
from onchip._tools.bench.cases import Case


def compilers_of(cases: Iterable[Case]) -> list["partial[None]"]:
    """What compiles their kernels, without repeats."""
    return list({repr(compiler): compiler for compiler in map(_compiler_of, cases)}.values())


def compile_ahead(cases: Iterable[Case]) -> None:
    """A failure is dropped: if it matters, the case meets it again and reports it."""
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        for job in [pool.submit(compiler) for compiler in compilers_of(cases)]:
            job.exception()
    finally:
        pool.shutdown(cancel_futures=True)


def _compiler_of(case: Case) -> "partial[None]":
    if case.page_size:
        return partial(
            precompile_paged,
            dtype=case.dtype,
            head_dim=case.head_dim,
            v_head_dim=case.v_head_dim,
            page_size=case.page_size,
            fp8_scales=case.cache_scales,
            share_prefixes=case.shared_keys > 0,
            deterministic=case.deterministic,
        )
    return partial(
        precompile,
        dtype=case.dtype,
        head_dim=case.head_dim,
        v_head_dim=case.v_head_dim,
        backward=case.measure == "backward",
        fp8=case.fp8,
        dense_mask=case.is_masked,
        bias=case.dtype if case.pattern and not case.is_masked else None,
    )
