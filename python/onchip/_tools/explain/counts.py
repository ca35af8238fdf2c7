"""The FLOPs and bytes of the calls that the library's cost model leaves out, counted by the same rules."""

from onchip._layout import LARGEST_HEAD_DIM, SCALED_CHANNELS
from onchip._tools.explain.shape import Shape

WIDEST_MODELLED_HEAD = 256


def beyond_cost_model(shape: Shape) -> str | None:
    """What the cost model lacks for this shape, or None."""
    if shape.top_k:
        return "sparse attention"
    if shape.absorbed:
        return "absorbed MLA"
    if WIDEST_MODELLED_HEAD < max(shape.head_dim, shape.v_head_dim) <= LARGEST_HEAD_DIM:
        return f"head dims over {WIDEST_MODELLED_HEAD}"
    return None


def count(shape: Shape) -> tuple[float, float, float]:
    """The FLOPs, the least HBM bytes, and the bytes if scores and P went through HBM."""
    if shape.heads % shape.kv_heads:
        raise ValueError(f"heads is {shape.heads}; that must be a multiple of the {shape.kv_heads} KV heads")
    if shape.absorbed and shape.v_head_dim > shape.head_dim:
        raise ValueError(f"the head dims are {shape.head_dim}/{shape.v_head_dim}; in absorbed MLA, V is a part of K")
    if shape.dtype == "fp8":
        raise ValueError(f"dtype is fp8, but quantised operands do not go with {beyond_cost_model(shape)}")
    scores, rows = scores_of_a_head(shape), shape.batch * shape.heads * shape.q_len
    qk_products, v_products, score_passes = (3, 2, 7) if shape.backward else (1, 1, 4)
    flops = 2 * shape.batch * shape.heads * scores * (qk_products * shape.head_dim + v_products * shape.v_head_dim)

    # Which keys the queries list is not known, so their lists are taken to overlap as little as they can.
    keys = min(_keys_in_reach(shape), scores)
    row_bytes = 2 * (shape.head_dim + shape.v_head_dim)
    least = rows * row_bytes + shape.batch * (keys * token_bytes(shape) + 4 * shape.q_len * shape.top_k)
    if shape.backward:  # the LSE, and a gradient for each of the other tensors
        least += rows * (4 + row_bytes) + shape.batch * shape.kv_len * token_bytes(shape)
    return float(flops), float(least), float(least + 2 * score_passes * rows * (shape.top_k or shape.kv_len))


def token_bytes(shape: Shape) -> int:
    """The keys and values of one token."""
    if not shape.absorbed:
        return shape.kv_heads * (shape.head_dim + shape.v_head_dim) * (1 if shape.fp8_cache else 2)
    if not shape.fp8_cache:
        return shape.kv_heads * 2 * shape.head_dim
    scales = -(-shape.v_head_dim // SCALED_CHANNELS)
    return shape.kv_heads * (shape.v_head_dim + 4 * scales + 2 * (shape.head_dim - shape.v_head_dim))


def scores_of_a_head(shape: Shape) -> int:
    """Those that the rows of one sequence see."""
    most = min(shape.top_k or shape.kv_len, shape.kv_len if shape.window is None else shape.window + 1)
    if not shape.causal:
        return shape.q_len * most

    def in_a_chunk(rows: int) -> int:
        rising = min(rows, most)
        return rising * (rising + 1) // 2 + (rows - rising) * most

    def before(position: int) -> int:
        chunk = shape.chunk or shape.kv_len
        return position // chunk * in_a_chunk(chunk) + in_a_chunk(position % chunk)

    return before(shape.kv_len) - before(max(shape.kv_len - shape.q_len, 0))


def _keys_in_reach(shape: Shape) -> int:
    first_row = max(shape.kv_len - shape.q_len, 0)
    window_start = 0 if shape.window is None else first_row - shape.window
    return shape.kv_len - max(window_start, first_row - first_row % shape.chunk if shape.chunk else 0)
