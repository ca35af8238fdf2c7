"""What CUDA graphs need of the backend's tables. The CPU has no graphs, so the runner and its batches are mocks."""

from types import SimpleNamespace

import torch
from sglang.srt.model_executor.forward_mode import ForwardMode

from onchip.integrations.sglang._steps import Steps

PAGES = torch.tensor([[0, 0, 0], [5, 1, 3], [2, 6, 4]], dtype=torch.int32)


def batch(rows, lengths, mode=ForwardMode.DECODE, **more):
    rows, lengths = torch.tensor(rows), torch.tensor(lengths)
    return SimpleNamespace(forward_mode=mode, req_pool_indices=rows, seq_lens=lengths, seq_lens_cpu=lengths, **more)


def test_a_captured_step_shows_each_later_batch():
    runner = SimpleNamespace(page_size=4)
    runner.req_to_token_pool = SimpleNamespace(req_to_token=(4 * PAGES[..., None] + torch.arange(4)).flatten(1).int())
    runner.token_to_kv_pool = SimpleNamespace(layer_router=SimpleNamespace(routes_to=lambda kind: True))
    runner.runner_ids = SimpleNamespace(ids_in=lambda kind, slots: slots + 40)
    steps = Steps(runner)
    steps.reserve(4)
    captured = steps.of(batch([0, 0], [1, 1]))
    assert captured.max_seqlen_k is None

    prefill = steps.of(batch([1], [7], ForwardMode.EXTEND, extend_seq_lens=torch.tensor([5]), extend_seq_lens_cpu=[5]))
    assert (prefill.cu_seqlens_q.tolist(), prefill.page_table.tolist()) == ([0, 5], [[5, 1]])
    steps.of(batch([2, 1], [9, 8]))
    assert (captured.cu_seqlens_q.tolist(), captured.kv_lens.tolist()) == ([0, 1, 2], [9, 8])
    assert captured.page_table.equal(PAGES[[2, 1]])
    assert captured.window_table.equal(PAGES[[2, 1]] + 10)
