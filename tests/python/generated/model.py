"""Attention in float64, with a bound for each element on what rounding may do to it.

A bound follows the roundings that a kernel on tensor cores has to make: P and dS to the input type, the saved output,
the results, and the approximate tanh. It is the sum of three parts.

- Errors that differ from term to term add in quadrature. With each at most u times its term, the sum passes
  4 u sqrt(sum of squared terms) with a chance under 1e-10, even if every term lies where rounding is coarsest.
- The small errors of float32 lean one way, since tensor cores truncate. They add in full.
- What all terms may have in common, and the last rounding, are a share of the result itself.

So a bound widens only where terms cancel or scores are large. For normal inputs it is about 2% of a typical element
in bfloat16, and a quarter of a percent in float16.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from generated.centres import centres_of

_DEVIATIONS = 4
_DOT = 2.0**-18  # of a dot product in float32, relative to the product of the norms
_FLOAT = 2.0**-21  # of a few operations in float32
_STEP = 2.0**-25  # that each term of a long sum may lose, relative to the sum
_TANH = 2.0**-11  # relative
_FLUSHED = 1e-36  # near the end of float32's normal range, where processors give 0
_ABSORBING = 1e30  # a bias beyond which float32 and float64 alike lose the score


class Bounded(NamedTuple):
    exact: torch.Tensor
    allowed: torch.Tensor


def roundoff(dtype):
    return torch.finfo(dtype).eps / 2


def underflow(dtype):
    """Half the smallest subnormal, or what a processor may flush to zero."""
    return max(torch.finfo(dtype).tiny * roundoff(dtype), _FLUSHED)


@dataclass(frozen=True)
class Rounding:
    """Relative errors, but for `lost`."""

    weights: float  # of P and dS
    lost: Any  # the share of a row's largest weight that each other may lose
    operands: float = 0.0  # of K and V, where a kernel rounds them again
    quantized: bool = False  # that also hits Q, and acts on rotated and centred values

    @classmethod
    def of(cls, dtype):
        return cls(roundoff(dtype), underflow(dtype))


class Model:
    """Takes padded sequences as [sequences, tokens, heads, dim], and gives its results in that form, the LSE too.

    `queries` and `keys` are their Tokens, and `keeps` is dropout's mask.
    """

    def __init__(self, q, k, v, queries, keys, rounding, *, dropout=0.0, keeps=None, **options):
        self.dtype, self.rounding = q.dtype, rounding
        self.q, self.k, self.v = (tensor.double().transpose(1, 2) for tensor in (q, k, v))
        self.scale = q.shape[-1] ** -0.5 if options.get("scale") is None else options["scale"]
        self.kept = None if keeps is None else keeps.double() / (1 - dropout)
        self.kept_scale = 1 / (1 - dropout)
        self._queries, self._keys, self._mask = queries, keys, options.get("mask")
        self._weigh(queries, keys, **options)

    def unseen_keys(self, by):
        """[sequences, keys, kv_heads, 1]: those that the "bounds", the "mask" or "all" hide from every row."""
        seen = self._seen[by].expand(self.p.shape)
        return ~self._grouped(seen).any(2).mT[..., None]

    def out(self, dtype):
        rounding, v = self.rounding, self.v
        weights = self._dropped(self.p)
        exact = self._over_keys(weights, v)
        sizes = v.abs()
        if rounding.quantized:  # a centre may be as large as a typical value
            sizes = (v.square() + self._mean_over_keys(v.square())).sqrt()
        lost = self._dropped(torch.minimum(self.p, rounding.lost * self._largest))
        relative = rounding.weights**2 + rounding.operands**2 + self._noise.square()
        spread = self._over_keys(weights.square() * relative + lost.square(), sizes.square()).sqrt()
        leaning = self._over_keys(weights * self._lean, sizes) + self._over_keys(lost, v).abs()
        # Errors of scores move the denominator too. What they have in common cancels, except against a sink.
        moved = (self.p * self._noise).norm(dim=-1, keepdim=True) + self._row_noise * self._sink
        shared = _DEVIATIONS * moved + self._row_lean + rounding.weights + rounding.operands
        return self._bounded(exact, spread, leaning, shared, self.p.shape[-1], dtype)

    def lse(self):
        allowed = (_DEVIATIONS * self._row_noise).log1p() + self._row_lean + _STEP * self.p.shape[-1]
        allowed = allowed + _FLOAT * (self._lse.nan_to_num(0, 0, 0).abs() + 4)
        return Bounded(self._lse[..., 0].mT, allowed[..., 0].mT)

    def centres(self):
        """Of the keys, as the GPU takes them for dQ; None under a softcap."""
        if self._tanh is not None:
            return None
        return centres_of(self.k, self._queries, self._keys, self._seen["bounds"], self._mask, self._bias)

    def gradients(self, d_out, d_lse, saved_out, centres=None):
        """By name; "scores" is dS. A kernel may take `saved_out`, which has been checked, for the exact output.

        With `centres`, dQ's errors are those of dS times the keys less these, and not times the keys.
        """
        p, rounding, (rows, keys) = self.p, self.rounding, self.p.shape[-2:]
        d_out, saved_out = (tensor.double().transpose(1, 2) for tensor in (d_out, saved_out))
        d_lse = d_lse.double().mT[..., None]
        weights = self._dropped(p)
        out = self._over_keys(weights, self.v)
        delta = (d_out * out).sum(-1, keepdim=True) - d_lse
        delta_moved = (d_out * (saved_out - out)).sum(-1, keepdim=True)
        d_out_norm = _DOT * d_out.norm(dim=-1, keepdim=True)
        delta_lean = d_out_norm * out.norm(dim=-1, keepdim=True) + _FLOAT * d_lse.abs()

        # Weights come back from the LSE, and so carry its error.
        lse_lean = self._row_lean + _STEP * keys
        lean, noise = self._lean + lse_lean + (p < _FLUSHED), self._noise + self._row_noise
        relative = rounding.weights**2 + noise.square()
        shared = rounding.weights + 2 * _DEVIATIONS * _largest(self._row_noise)

        d_logits = p * (self._dropped(self._over_keys(d_out, self.v.mT)) - delta)
        moved = p * delta_moved
        sizes = d_logits.abs() + moved.abs()
        leaning = sizes * lean + p * (d_out_norm * self._key_norms(self.v) * self.kept_scale + delta_lean)
        found = {}
        if self._bias is not None:
            summed = [part.sum_to_size(self._bias.shape) for part in (d_logits, sizes.square() * relative, leaning)]
            leaning_sum = summed[2] + moved.sum_to_size(self._bias.shape).abs()
            terms = p.numel() // max(self._bias.numel(), 1)
            bounded = self._bounded(summed[0], summed[1].sqrt(), leaning_sum, shared, terms, self._bias.dtype)
            found["bias"] = Bounded(*(part.transpose(1, 2) for part in bounded))
        sink_lean_by_row = self._sink * (
            delta.abs() * (lse_lean + _DEVIATIONS * self._row_noise + 64 * _FLOAT) + delta_lean
        )
        exact, sink_moved, sink_lean = (
            x.sum((0, 2, 3)) for x in (-self._sink * delta, self._sink * delta_moved, sink_lean_by_row)
        )
        found["sinks"] = Bounded(exact, sink_moved.abs() + sink_lean + 1e-30)

        d_scores = d_logits
        if self._tanh is not None:
            slope = 1 - self._tanh.square()
            leaning = leaning + sizes * 2 * (_TANH * self._tanh.square() + _FLOAT)
            d_scores, moved, sizes = d_logits * slope, moved * slope, sizes * slope
        found["scores"] = Bounded(d_scores, leaning)

        lost = sizes.clamp(max=rounding.lost)
        variance = sizes.square() * relative + lost.square()
        lost = lost * d_scores.sign()
        terms = rows * (self.q.shape[1] // self.k.shape[1])

        def product(over, other, count, more=0):
            other = other * self.scale
            known = over(leaning, other.abs()) + over(moved, other).abs() * (1 + shared) + over(lost, other).abs()
            spread = over(variance, other.square()).sqrt()
            return self._bounded(over(d_scores, other), spread, known + more, shared, count, self.dtype)

        found["k"] = product(self._over_rows, self.q, terms)
        found["q"] = product(self._over_keys, self.k, keys)
        if centres is not None:
            # A centre still multiplies the error of what dS should add up to, and that of the float32 sums.
            in_sum = sink_lean_by_row + (self._sink * delta_moved).abs() + 4 * _FLOAT * d_lse.abs() * _by_row(p).sign()
            in_sum = in_sum + (_STEP * keys + 2 * _FLOAT) * _by_row(sizes + leaning)
            # The kernel may round a centre the other way, and it rounds the keys less the centre.
            of_d_scores = _by_row(moved).abs() + _by_row(leaning + lost.abs()) + _DEVIATIONS * _by_row(variance).sqrt()
            in_sum = in_sum + 2 * rounding.weights * of_d_scores + roundoff(self.dtype) * _by_row(d_scores).abs()
            by_head = (self.scale * centres).abs().repeat_interleave(self.q.shape[1] // self.k.shape[1], 1)
            in_keys = self._over_keys((sizes * rounding.weights).square(), (self.scale * (self.k - centres)).square())
            more = in_sum * by_head + _DEVIATIONS * (2**0.5 - 1) * in_keys.sqrt() * by_head.sign()
            found["q"] = found["q"]._replace(allowed=product(self._over_keys, self.k - centres, keys, more).allowed)

        lost = self._dropped(p.clamp(max=rounding.lost))
        spread = self._over_rows(weights.square() * relative + lost.square(), d_out.square()).sqrt()
        known = self._over_rows(weights * lean, d_out.abs()) + self._over_rows(lost, d_out).abs()
        found["v"] = self._bounded(self._over_rows(weights, d_out), spread, known, shared, terms, self.dtype)
        return found

    def _weigh(self, queries, keys, *, softcap=None, alibi_slopes=None, sinks=None, mask=None, bias=None, **bounds):
        row, key = (torch.arange(tokens.longest, device=self.q.device) for tokens in (queries, keys))
        position = (row + (keys.counts - queries.counts)[:, None])[:, None, :, None]
        exist = queries.exist[:, None, :, None] & keys.exist[:, None, None, :]
        visible = exist & _visible(position, key, **bounds)
        self._seen = {"bounds": visible, "mask": exist if mask is None else mask}
        self._bias, self._tanh = bias, None

        scores = self._over_keys(self.q * self.scale, self.k.mT)
        q_norm = abs(self.scale) * self.q.norm(dim=-1, keepdim=True)
        lean, noise = _DOT * q_norm * self._key_norms(self.k), self._operand_noise(scores)
        if softcap:
            self._tanh = (scores / softcap).tanh()
            scores = softcap * self._tanh
            noise = noise + _TANH * scores.abs()
            lean = lean + _FLOAT * softcap
        if alibi_slopes is not None:
            shift = alibi_slopes.double()[..., None, None] * (position - key).abs()
            scores, lean = scores - shift, lean + _FLOAT * shift
        if bias is not None:
            bias = bias.detach().double()
            visible = visible & (bias > -torch.inf)
            scores, lean = scores + bias, lean + _FLOAT * _unless_absorbing(bias)
        self._seen["all"] = visible = visible if mask is None else visible & mask

        sink = scores.new_full(scores.shape[1:2], -torch.inf) if sinks is None else sinks.detach().double()
        logits = torch.cat([scores.where(visible, -torch.inf), sink[:, None, None].expand(*scores.shape[:3], 1)], -1)
        top = logits.amax(-1, keepdim=True)
        weights = (logits - top.nan_to_num(0, 0, 0)).exp()
        total = weights.sum(-1, keepdim=True)
        self._lse, self._largest = top + total.log(), 1 / total.clamp(min=1)
        self.p, self._sink = weights[..., :-1] * self._largest, weights[..., -1:] * self._largest

        # From errors of scores to relative errors of weights. The backward pass starts its products from the LSE.
        self._lean = (lean + _DOT * _unless_absorbing(self._lse).clamp(max=1e3) + 8 * _FLOAT).clamp(max=30).expm1()
        self._noise = (_DEVIATIONS * noise).clamp(max=100).expm1() / _DEVIATIONS
        self._row_lean, self._row_noise = ((self.p * x).sum(-1, keepdim=True) for x in (self._lean, self._noise))
        # If the heaviest keys lose weight, all others gain it.
        self._noise = self._noise * (_DEVIATIONS * self.p * noise).sum(-1, keepdim=True).clamp(max=100).exp()

    def _operand_noise(self, scores):
        if not self.rounding.operands:
            return scores.new_zeros(())
        q, k = (self.q * self.scale).square(), self.k.square()
        if self.rounding.quantized:
            # The rotation spreads a vector evenly over runs of channels, whose length is a power of two from 32.
            depth = -(-q.shape[-1] // 32) * 32
            run = depth & -depth
            q, k = (pad(x, (0, depth - x.shape[-1])).unflatten(-1, (-1, run)).sum(-1) for x in (q, k))
            k = (k + self._mean_over_keys(k)) / run
        # Channels of one size round alike, which moves a score by a share of itself.
        return self.rounding.operands * (self._over_keys(q, k.mT).sqrt() + scores.abs() / _DEVIATIONS)

    def _bounded(self, exact, spread, known, shared, terms, dtype):
        summing = _STEP * terms + _FLOAT
        allowed = (
            _DEVIATIONS * spread * (1 + summing / self.rounding.weights) + known + exact.abs() * (shared + summing)
        )
        allowed = allowed + (exact.abs() + allowed) * roundoff(dtype) + underflow(dtype)
        return Bounded(exact.transpose(1, 2), allowed.transpose(1, 2))

    def _dropped(self, values):
        return values if self.kept is None else values * self.kept

    def _mean_over_keys(self, values):
        total = (values * self._keys.exist[:, None, :, None]).sum(2, keepdim=True)
        return total / self._keys.counts.clamp(min=1)[:, None, None, None]

    def _key_norms(self, values):
        return values.norm(dim=-1).repeat_interleave(self.q.shape[1] // self.k.shape[1], 1)[:, :, None, :]

    def _grouped(self, by_row):
        """The rows of the heads that share a KV head, end to end."""
        (count, heads, rows, width), kv_heads = by_row.shape, self.k.shape[1]
        return by_row.reshape(count, kv_heads, heads // kv_heads * rows, width)

    def _over_keys(self, by_row, by_kv_head):
        return (self._grouped(by_row) @ by_kv_head).view(*by_row.shape[:3], by_kv_head.shape[-1])

    def _over_rows(self, by_pair, by_row):
        return self._grouped(by_pair).mT @ self._grouped(by_row)


def _visible(position, key, *, scale=None, causal=False, window=None, chunk=None):
    left, right = window or (None, None)
    visible = key >= (0 if left is None else position - left)
    if causal or right is not None:
        visible = visible & (key <= position + (0 if causal else right))
    return visible & (key // chunk == position // chunk) if chunk else visible


def _unless_absorbing(values):
    return values.abs().where(values.abs() < _ABSORBING, 0)


def _by_row(values):
    return values.sum(-1, keepdim=True)


def _largest(values):
    return values.amax() if values.numel() else 0.0
