"""Signals reach their handlers during a long call on the CPU."""

import signal
import time

import pytest
import torch

import onchip
from onchip.compat import fa3

LONG = 1 << 18


@pytest.fixture
def dirty_memory():
    """Off: filling the large results would take the signals that are meant for the calls."""


@pytest.fixture
def alarm():
    """Signals at intervals of the process's own CPU time, so that a busy machine changes nothing."""

    def start(handler, interval=0):
        signal.signal(signal.SIGPROF, handler)
        signal.setitimer(signal.ITIMER_PROF, 0.05, interval)

    before, threads = signal.getsignal(signal.SIGPROF), torch.get_num_threads()
    torch.set_num_threads(2)
    yield start
    signal.setitimer(signal.ITIMER_PROF, 0)
    signal.signal(signal.SIGPROF, before)
    torch.set_num_threads(threads)


def repeated(*shape, dtype=torch.float32):
    return torch.ones(shape[-1], dtype=dtype).expand(shape)


def backward(wanted):
    # All of the time goes into the backward pass, which takes the output and the LSE as given.
    q, lse = repeated(1, LONG // 4, 1, 32), repeated(1, 1, LONG // 4)
    gradients = {name: torch.empty(q.shape) for name in wanted}
    return lambda: fa3._flash_attn_backward(q, q, q, q, q, lse, **gradients)


def autograd():
    q = repeated(1, 16_384, 1, 128).requires_grad_()
    loss = onchip.attention(q, q, q).sum()
    return loss.backward


def paged():
    cache, table = repeated(1, 4096, 1, 64), torch.zeros(1, 1 << 14, dtype=torch.int32)
    return lambda: onchip.paged_attention(repeated(1, 64, 4, 64), cache, cache, table, torch.tensor([1 << 26]))


def forward(**options):
    q, k = repeated(1, LONG // 8, 1, 32), repeated(1, LONG, 1, 32)
    return lambda: onchip.attention(q, k, k, **options)


def merge():
    outs, lses = repeated(32, 1, LONG * 32, 1, 8), torch.zeros(()).expand(32, 1, 1, LONG * 32)
    return lambda: onchip.merge(outs, lses)


def prepare_mask():
    mask = torch.ones(LONG * 2, dtype=torch.bool).as_strided((1 << 16, LONG // 4), (1, 2))
    return lambda: onchip.prepare_mask(mask)


def quantize():
    q = repeated(1, LONG * 4, 1, 64)
    return lambda: onchip.quantize(q, q, q)


def append():
    tokens = LONG * 64
    new, caches = repeated(1, tokens, 1, 16), torch.empty(2, 1, tokens, 1, 16, dtype=torch.float8_e4m3fn)
    return lambda: onchip.append_kv(new, new, *caches, None, torch.tensor([tokens]), k_scale=2.0, v_scale=2.0)


# Left alone, each takes about a second or more. The second signal can take 0.1 s to be seen, on any machine.
CALLS = {
    "forward": forward,
    "fp8": lambda: forward(precision="fp8"),
    "backward for q": lambda: backward(["dq"]),
    "backward for k and v": lambda: backward(["dk", "dv"]),
    "autograd": autograd,
    "paged": paged,
    "merge": merge,
    "prepare_mask": prepare_mask,
    "quantize": quantize,
    "append": append,
}


@pytest.mark.parametrize("name", CALLS)
def test_ctrl_c_stops_the_call(name, alarm):
    call = CALLS[name]()
    handled = []

    # Pending signals merge into one, so a call that ignored them would not get this far, however soon it ended.
    def interrupt_the_second_time(*_):
        handled.append(None)
        if len(handled) == 2:
            raise KeyboardInterrupt

    def call_with_signals():
        alarm(interrupt_the_second_time, interval=0.05)
        call()
        signal.setitimer(signal.ITIMER_PROF, 0)

    start = time.process_time()
    with pytest.raises(KeyboardInterrupt):
        call_with_signals()
    assert time.process_time() - start < 1
    q = torch.ones(1, 4, 1, 8)
    assert onchip.attention(q, q, q).equal(q)


def test_a_handler_that_returns_may_call_onchip_and_the_call_goes_on(alarm):
    outs, lses = repeated(32, 1, LONG * 4, 1, 8), torch.zeros(()).expand(32, 1, 1, LONG * 4)
    inner = []
    alarm(lambda *_: inner.append(onchip.merge(3 * outs[:2, :, :5], lses[:2, ..., :5])[0]))
    assert (onchip.merge(outs, lses)[0] == 1).all()
    assert (inner[0] == 3).all()
