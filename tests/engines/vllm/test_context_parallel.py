"""Real vLLM on two ranks, each of which caches half of the tokens, against transformers."""

import json
import pickle
from pathlib import Path

import pytest

from engine import assert_as_likely
from processes import run_python
from random_models import LATENT, REQUESTS, saved

ONE_KV_HEAD = {"num_key_value_heads": 1}
# The second rank then has nothing of a short request.
LONG_RUNS = {"cp_kv_cache_interleave_size": 16}
# The model's type, changes to its config, and vLLM's settings.
CASES = {
    "sinks": ("granite_swa", ONE_KV_HEAD | {"layer_types": ["full_attention"] * 2}, LONG_RUNS),
    "all_to_all": ("llama", ONE_KV_HEAD, {"dcp_comm_backend": "a2a"}),
    "mla": ("deepseek_v3", LATENT, LONG_RUNS),
    "odd_dim": ("llama", ONE_KV_HEAD | {"head_dim": 24}, {}),
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """By case, transformers' model and each rank's results."""
    folder = tmp_path_factory.mktemp("two_ranks")
    models = {name: saved(folder / name, kind, **changes) for name, (kind, changes, _) in CASES.items()}
    (folder / "cases.json").write_text(json.dumps({name: case[2] for name, case in CASES.items()}))
    here = Path(__file__).parent
    run_python(
        here / "two_ranks.py", folder, OMP_NUM_THREADS="1", PYTHONPATH=f"{here}:{here.parents[1]}/python/support"
    )
    ranks = [pickle.loads((folder / f"rank{rank}.pickle").read_bytes()) for rank in range(2)]
    return {name: (model, [results[name] for results in ranks]) for name, model in models.items()}


@pytest.mark.parametrize("case", ["sinks", "all_to_all", "mla"])
def test_both_ranks_agree_with_transformers(served, case):
    model, ranks = served[case]
    for results in ranks:
        assert len(results) == len(REQUESTS)
        for result in results:
            assert_as_likely(result, model)


def test_a_head_dim_that_vllm_cannot_merge_is_refused_at_start_up(served):
    for error in served["odd_dim"][1]:
        assert "(DCP) does not go with a head dim of 24" in str(error)
