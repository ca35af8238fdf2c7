import pytest

from onchip._info import info
from onchip._precompile import precompile, precompile_paged
from processes import run_python


def test_info_describes_the_machine():
    found = info()
    assert found.cpu_instruction_set
    assert found.cpu_threads >= 1
    assert bool(found.driver_version) != bool(found.driver_problem)
    assert bool(found.nvrtc_version) != bool(found.nvrtc_problem)


@pytest.mark.parametrize("backward", [False, True])
def test_fills_the_cache_without_pytorch(backward, tmp_path):
    if not info().nvrtc_version:
        pytest.skip(info().nvrtc_problem)
    script = f"""
import sys
sys.modules["torch"] = None
from onchip._precompile import precompile
precompile(dtype="float16", head_dim=46, window=(8, 0), backward={backward})
"""
    run_python("-c", script, ONCHIP_CACHE_DIR=str(tmp_path))
    names = " ".join(path.name for path in tmp_path.rglob("*"))
    assert "forward" in names
    assert ("backward" in names) == backward


def test_refuses_what_the_gpu_cannot_run():
    with pytest.raises(ValueError, match="576"):
        precompile(dtype="bfloat16", head_dim=640)
    with pytest.raises(NotImplementedError, match="float32"):
        precompile(dtype="float32", head_dim=64)
    for mode in ("int8", "e4m3"):
        with pytest.raises(ValueError, match="8-bit attention takes at most 256"):
            precompile(dtype="bfloat16", head_dim=272, **{mode: True})
    with pytest.raises(ValueError, match="either INT8 or FP8"):
        precompile_paged(dtype="bfloat16", head_dim=64, int8_cache=True, fp8_scales="static")


@pytest.mark.gpu  # it needs none, but compiles too much for CI
@pytest.mark.hopper
def test_fills_the_cache_for_fp8_masks_and_pages(tmp_path):
    script = """
import os, pathlib, torch, onchip
from onchip._precompile import precompile, precompile_paged
kind = {"dtype": "bfloat16", "head_dim": 64}
precompile(**kind, fp8=True, int8=True, e4m3=True)
precompile(**kind, dense_mask=True)
precompile_paged(**kind, fp8_scales="static")
precompile_paged(**kind, int8_cache=True, k_offset=True)
def files():
    return sorted(path.name for path in pathlib.Path(os.environ["ONCHIP_CACHE_DIR"]).rglob("*"))
before = files()
q = torch.randn(8, 16, 2, 64, dtype=torch.bfloat16, device="cuda")
table = torch.arange(8, device="cuda").view(1, 8)
for precision in ("fp8", "int8"):
    onchip.attention(*onchip.quantize(q, q, q, precision=precision))
    onchip.attention(q, q, q, precision=precision)
onchip.attention(*[q.to(torch.float8_e4m3fn)] * 3, q_descale=1, k_descale=1, v_descale=1)
onchip.attention(q, q, q, mask=q[0, :, 0, :16] > 0)
k, v = (q.to(torch.float8_e4m3fn) for _ in range(2))
int8 = (*torch.zeros(2, 8, 16, 2, 64, dtype=torch.int8, device="cuda"), table, table.new_tensor([128]))
scales = {name: torch.ones(8, 16, 2, device="cuda") for name in ("k_scale", "v_scale")}
for rows in (q[:1, :1], q.view(1, 128, 2, 64), q.view(1, 128, 2, 64).repeat(1, 1, 8, 1)):
    onchip.paged_attention(rows, k, v, table, table.new_tensor([128]), k_scale=0.5, v_scale=0.5)
    onchip.paged_attention(rows, *int8, k_offset=q[0, 0], **scales)
assert files() == before, set(files()) - set(before)
"""
    run_python("-c", script, ONCHIP_CACHE_DIR=str(tmp_path))
