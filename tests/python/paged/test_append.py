"""append_kv: what it writes, and that it writes nothing else."""

import pytest
import torch

import onchip
from catalogue import each
from checks import RESOLUTION, assert_close, assert_same_bits
from layouts import LAYOUTS, READABLE_ON_GPU
from paged import Paged, as_integers
from problems import randn
from reference import rotated

PACKED = {"q_len": (1, 0, 70, 17), "kv_lens": (1, 63, 129, 200)}


class Append:
    """The new tokens are the queries of a Paged problem, whose cache they overwrite."""

    def __init__(self, problem, device):
        self.call = call = problem.make(device)
        rows = call.q.shape[:-2]
        self.k, self.v = (
            randn(*rows, *cache.shape[2:], seed=seed, device=device, dtype=call.q.dtype)
            for seed, cache in enumerate((call.k_cache, call.v_cache))
        )
        self.scales = {name: scale for name, scale in call.options.items() if name.endswith("_scale")}
        counts = problem.q_len if isinstance(problem.q_len, tuple) else [problem.q_len] * len(problem.kv_lens)
        spans = list(zip(problem.kv_lens, counts, strict=True))
        self.is_new = torch.cat([torch.arange(length) >= length - count for length, count in spans]).to(device)
        self.places = torch.cat([torch.arange(length - count, length) for length, count in spans]).view(rows).to(device)

    def run(self, **options):
        cu_seqlens = self.call.options.get("cu_seqlens_q")
        return onchip.append_kv(self.k, self.v, *self.call[1:5], cu_seqlens=cu_seqlens, **self.scales | options)

    def written(self):
        tensors = {name: scale for name, scale in self.scales.items() if torch.is_tensor(scale)}
        return {"k_cache": self.call.k_cache, "v_cache": self.call.v_cache} | tensors

    def check(self, expected_k=None, **options):
        """Gives what append_kv returned."""
        before = {name: tensor.clone() for name, tensor in self.written().items()}
        result = self.run(**options)
        self._assert_stored("k", self.k if expected_k is None else expected_k, rounded=expected_k is not None)
        self._assert_stored("v", self.v, rounded=False)
        self.assert_unchanged(before, but=self.is_new)
        return result

    def assert_unchanged(self, before, but):
        slots = tuple(index[but] for index in self.call.slots()[1:])
        for name, tensor in self.written().items():
            if tensor.dim() > 2:
                as_integers(before[name])[slots] = as_integers(tensor)[slots]
            assert_same_bits(tensor, before[name], f"{name}, outside the new tokens,")

    def _assert_stored(self, name, expected, rounded):
        expected = expected.double().flatten(0, -3)
        allowed = RESOLUTION[self.k.dtype] * expected.abs() + 1e-5 if rounded else torch.zeros_like(expected)
        if self.call.k_cache.element_size() == 1:  # half a step of E4M3, normal or subnormal
            scaled = torch.is_tensor(self.scales["k_scale"])
            allowed += expected.abs() / 16 + (expected.abs().amax(-1, keepdim=True) * 2e-5 if scaled else 2**-10)
        assert_close(f"the new {name}", self.call.contents(name)[self.is_new], expected, allowed)


def rotary_tables(pairs, device, dtype=torch.float32, positions=200):
    angles = 3 * randn(positions, pairs, seed=5, device=device, dtype=torch.float32)
    return {"rotary_cos": angles.cos().to(dtype), "rotary_sin": angles.sin().to(dtype)}


def check_rotation(append, rotary, positions=None):
    turned = append.places if positions is None else positions
    q = append.call.q.clone()
    q_out = append.check(rotated(append.k, turned, **rotary), q=q, positions=positions, **rotary)
    expected = rotated(q, turned, **rotary)
    assert_close("the rotated q", q_out, expected, RESOLUTION[q.dtype] * expected.abs() + 1e-5)
    assert_same_bits(q, append.call.q, "the given q")


@each(
    [
        Paged(small=True),
        Paged((20, 63, 129), 20),
        *(Paged(**PACKED, page_size=size, small=size == 3) for size in (16, 1, 3, 256, None)),
        Paged(**PACKED, dim=80, dtype=torch.float16, kv_heads=3),
        Paged(**PACKED, dim=192, v_dim=128),
        *(Paged(**PACKED, fp8=scales, small=scales == "token") for scales in ("unscaled", "head", "sequence", "token")),
        Paged(**PACKED, fp8="token", dim=80, dtype=torch.float16),
        Paged(**PACKED, fp8="token", dim=256, kv_heads=1),
        Paged((3, 9, 17) * 100, (1, 0, 2) * 100, group=1, kv_heads=1),
    ]
)
def test_tokens_reach_their_slots(problem, device):
    assert Append(problem, device).check() is None


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("problem", "pairs", "table_dtype"),
    [
        pytest.param(Paged((20, 63, 200), 3), 64, torch.float32, marks=pytest.mark.small),
        (Paged(**PACKED), 32, torch.bfloat16),
        (Paged(**PACKED, group=3), 5, torch.float32),
        (Paged(**PACKED, dim=80, dtype=torch.float16), 20, torch.float16),
        (Paged(**PACKED, fp8="token"), 64, torch.float32),
    ],
    ids=str,
)
def test_rotation(problem, pairs, table_dtype, interleaved, device):
    check_rotation(
        Append(problem, device), rotary_tables(pairs, device, table_dtype) | {"rotary_interleaved": interleaved}
    )


@each([Paged((20, 63, 200), 3), Paged(**PACKED)])
def test_positions_choose_the_angles_but_not_the_slots(problem, device):
    append = Append(problem, device)
    check_rotation(append, rotary_tables(64, device, positions=50), positions=append.places * 7 % 50)


def test_without_tables_q_is_copied(device):
    append = Append(Paged(), device)
    assert_same_bits(append.check(q=append.call.q), append.call.q)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, device):
    append = Append(Paged((20, 63, 200), 3), device)
    append.k, append.v, q = (LAYOUTS[layout](tensor) for tensor in (append.k, append.v, append.call.q))
    of_cache = READABLE_ON_GPU.get(layout, torch.clone)
    append.call = append.call._replace(k_cache=of_cache(append.call.k_cache), v_cache=of_cache(append.call.v_cache))
    assert_same_bits(append.check(q=q), append.call.q)


def test_dynamic_scales_follow_each_token_and_head(device):
    append = Append(Paged(**PACKED, fp8="token"), device)
    for seed, tensor in enumerate((append.k, append.v)):
        tensor *= 2 ** (4 * randn(*tensor.shape[:-1], 1, seed=seed, device=device))
        tensor[3] = 0
    append.check()


def test_static_scales_saturate(device):
    append = Append(Paged(fp8="head"), device)
    append.k[..., 0], append.k[..., 1] = 1e4, -1e4
    append.run()
    limit = 448 * append.scales["k_scale"].double()[:, None] * torch.tensor([1, -1], device=device)
    assert_close("the new k", append.call.contents("k")[append.is_new][..., :2], limit.expand(4, 2, 2), 1e-5)


def test_a_length_of_0_skips_its_sequence(device):
    append = Append(Paged((20, 0, 63)), device)
    before = {name: tensor.clone() for name, tensor in append.written().items()}
    q_out = append.run(q=append.call.q, **rotary_tables(64, device))
    assert q_out.isfinite().all()
    assert_close("the new v", append.call.contents("v")[append.is_new], append.v[[0, 2], 0], 0)
    append.assert_unchanged(before, but=append.is_new)


# What to spoil in the second of sequences of 20, 63 and 40 tokens, 3 of them new; the words of the error.
BAD_CONTENTS = {
    "past the last page": (lambda call: call.kv_lens[1].fill_(67), r"page_table\[1, 4\] is -1"),
    "past the table": (lambda call: call.kv_lens[1].fill_(6 * 16 + 3), r"kv_lens\[1\].*past the last page"),
    "page past the end": (lambda call: call.page_table[1, 3].fill_(len(call.k_cache)), r"page_table\[1, 3\]"),
    "huge page": (lambda call: call.page_table[1, 3].fill_(2**31 - 1), r"page_table\[1, 3\]"),
    "negative length": (lambda call: call.kv_lens[1].fill_(-(2**31)), r"kv_lens\[1\]"),
}


@pytest.mark.parametrize("fault", BAD_CONTENTS)
def test_bad_contents_are_an_error_where_they_are_checked(fault, device, monkeypatch):
    spoil, words = BAD_CONTENTS[fault]
    append = Append(Paged((20, 63, 40), 3), device)
    before = append.call.k_cache.clone()
    spoil(append.call)
    if device == "cuda":
        monkeypatch.setenv("ONCHIP_CHECK", "1")
    with pytest.raises(ValueError, match=words):
        append.run()
    assert_same_bits(append.call.k_cache, before)


@pytest.mark.gpu
@pytest.mark.small
@pytest.mark.parametrize("fault", BAD_CONTENTS)
def test_bad_contents_overwrite_nothing(fault):
    append = Append(Paged((20, 63, 40), 3, fp8="token"), "cuda")
    before = {name: tensor.clone() for name, tensor in append.written().items()}
    sound = append.call
    append.call = sound._replace(page_table=sound.page_table.clone(), kv_lens=sound.kv_lens.clone())
    BAD_CONTENTS[fault][0](append.call)
    append.run(**rotary_tables(64, "cuda"))
    append.call = sound
    append.assert_unchanged(before, but=append.is_new & (sound.slots()[0] != 1))


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [None, "token"])
def test_a_length_below_the_new_tokens_gives_nan(fp8):
    append = Append(Paged((20, 63, 40), 3, fp8=fp8), "cuda")
    append.call.kv_lens[1] = 2
    append.run()
    append.call.kv_lens[1] = 63
    for name in "kv":
        assert append.call.contents(name).isnan().all(-1).all(-1).nonzero().flatten().tolist() == [20, 21]


@pytest.mark.gpu
@pytest.mark.parametrize("position", [-1, 2**20])
def test_a_position_outside_the_rotary_tables_gives_nan(position):
    append = Append(Paged((20, 63, 40), 3), "cuda")
    positions = torch.zeros(3, 3, dtype=torch.int32, device="cuda")
    positions[1, 2] = position
    append.run(positions=positions, **rotary_tables(64, "cuda"))
    assert append.call.contents("k").isnan().any(-1).all(-1).nonzero().flatten().tolist() == [20 + 62]


@pytest.mark.gpu
def test_a_page_past_four_gigabytes():
    k_cache, v_cache = torch.zeros(2, 131_080, 16, 8, 128, dtype=torch.bfloat16, device="cuda")
    k, v = randn(2, 1, 16, 8, 128, seed=0, device="cuda")
    table = torch.tensor([[131_079]], device="cuda")
    onchip.append_kv(k, v, k_cache, v_cache, table, table.new_tensor([16]))
    assert_same_bits(k_cache[-1:], k)
    assert_same_bits(v_cache[-1:], v)
