"""two_ranks.py FOLDER: serves the cases of FOLDER/cases.json on two ranks, with decode context parallelism.

Each rank saves, for each case, its results or the error that refused it.
"""

import json
import os
import pickle
import sys
from datetime import timedelta
from pathlib import Path

import torch
from triton.runtime.interpreter import InterpretedFunction

from engine import engine
from random_models import GREEDY, REQUESTS

PARALLEL = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}


def serve(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    results = {}
    for index, (name, settings) in enumerate(json.loads((folder / "cases.json").read_text()).items()):
        # vLLM would meet through a store that listens on every interface.
        meeting = {"init_method": (folder / f"store{index}").as_uri(), "timeout": timedelta(seconds=120)}
        torch.distributed.init_process_group("gloo", rank=rank, world_size=2, **meeting)
        try:
            with engine(folder / name, distributed_executor_backend="external_launcher", **PARALLEL | settings) as llm:
                results[name] = llm.generate(REQUESTS, GREEDY)
        except NotImplementedError as error:
            results[name] = error
    (folder / f"rank{rank}.pickle").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    # vLLM's merge of the shards counts these, which only a compiled Triton kernel has. With none, all go by position.
    InterpretedFunction.constexprs = ()
    # Forked ranks share these imports, which take longer than the rest.
    torch.multiprocessing.start_processes(serve, (Path(sys.argv[1]),), nprocs=2, start_method="fork")
