"""Processes that form a gloo group on loopback and run functions of the tests on request."""

import multiprocessing
import os
import pickle
from datetime import timedelta

import torch
import torch.distributed as dist

from dirty import dirty_allocators

REPLY_SECONDS = 120

# A fork of the test process would inherit OpenMP's and CUDA's state without their threads. This server has only
# imported PyTorch, once for all ranks.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["onchip.distributed", "pytest"])


class World:
    """`subgroups` lists the members of further groups, each of a different size."""

    def __init__(self, size, folder, subgroups=(), timeout_seconds=60):
        self.members = {len(members): members for members in (range(size), *subgroups)}
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = _context.Pipe()
            arguments = (theirs, rank, size, folder / "store", subgroups, timeout_seconds)
            self.processes.append(_context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.join()

    def outcomes(self, size, function, *args, **kwargs):
        """What function(group, ...) returns or raises on each rank of the group of that size; None if it died."""
        pipes = [self.pipes[rank] for rank in self.members[size]]
        for pipe in pipes:
            # The pipe's own pickler would move tensors to shared memory.
            pipe.send_bytes(pickle.dumps((size, function, args, kwargs)))
        return [_reply(pipe) for pipe in pipes]

    def results(self, *args, **kwargs):
        outcomes = self.outcomes(*args, **kwargs)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes


def _reply(pipe):
    assert pipe.poll(REPLY_SECONDS), "a rank hangs"
    try:
        return pickle.loads(pipe.recv_bytes())
    except EOFError:
        return None


def _serve(pipe, rank, size, store, subgroups, timeout_seconds):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dirty_allocators()
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=REPLY_SECONDS), size, rank)
    timeout = timedelta(seconds=timeout_seconds)
    groups = {size: None} | {len(members): dist.new_group(members, timeout) for members in subgroups}
    while True:
        group_size, function, args, kwargs = pickle.loads(pipe.recv_bytes())
        try:
            outcome = function(groups[group_size], *args, **kwargs)
        except Exception as error:
            outcome = error
        pipe.send_bytes(pickle.dumps(outcome))
