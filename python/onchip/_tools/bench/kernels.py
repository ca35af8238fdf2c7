"""Compiles many kernels in parallel. Left to their first calls, they would compile one after another."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from onchip._precompile import precompile, precompile_paged
from onchip._tools.bench.cases import Case

CORES = len(os.sched_getaffinity(0))


def compilers_of(cases: Iterable[Case]) -> list["partial[None]"]:
    """One call for each distinct set of kernels that the cases need. Those of a function are left to its first call."""
    compilers = (compiler for case in cases if not case.function for compiler in _compilers_of(case))
    return list({repr(compiler): compiler for compiler in compilers}.values())


def compile_ahead(cases: Iterable[Case]) -> None:
    def attempt(compiler: Callable[[], None]) -> None:
        with suppress(Exception):  # a case that needs a failed kernel fails again, and reports it
            compiler()

    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(attempt, compilers_of(cases)))


def _compilers_of(case: Case) -> list["partial[None]"]:
    keywords: dict[str, Any] = {"dtype": case.dtype, "head_dim": case.head_dim, "v_head_dim": case.v_head_dim}
    keywords["absorbed"] = case.absorbed
    if case.top_k:
        keywords["indices"] = True
    if case.page_size:
        keywords |= {"page_size": case.page_size, "k_offset": case.k_offset, "deterministic": case.deterministic}
        keywords |= {"int8_cache": True} if case.int8_cache else {"fp8_scales": case.cache_scales}
        return [partial(precompile_paged, share_prefixes=case.shared_keys > 0, **keywords)]
    keywords |= {"backward": case.measure == "backward", "dense_mask": case.is_masked}
    keywords["softcap"] = case.softcap is not None
    keywords["bias"] = case.dtype if case.pattern and not case.is_masked else None
    modes = ("fp8", "int8", "e4m3") if case.fp8 else ("int8",) if case.int8 else ()
    variants: list[dict[str, Any]] = [*({mode: True} for mode in modes), {}]
    return [partial(precompile, **keywords, **variant) for variant in variants]
