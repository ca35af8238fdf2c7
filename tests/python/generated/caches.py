"""Paged caches for drawn cases, with NaN in every slot and scale that a call has no business reading."""

import torch

import layouts
from generated.inputs import Source, index_dtype, power_of_two_below, storage, upload
from paged import as_integers
from problems import amid_nan


class Pages:
    """Shuffled pages, of which the first and the last belong to nobody."""

    def __init__(self, case, keys):
        self.case, self.device, self._keys = case, keys.device, keys
        self._source = Source(case, "cache", keys.device)
        self._largest = 127 if "int8_cache" in case.kind else 448
        size = case.cache.page_size
        self.size = size or keys.longest + 9
        table = self._table() if size else torch.arange(len(case.kv_lens))[:, None]
        self.count = int(table.max().clamp(min=0)) + (2 if size else 1)
        self._entries = upload(table, self.device)
        # A token that does not exist gets the slot after the last.
        token = torch.arange(keys.longest, device=self.device)
        slots = self._entries[:, token // self.size] * self.size + token % self.size
        self.slots = slots.where(keys.exist, self.count * self.size)
        self.lengths = keys.counts.to(index_dtype(case))

    def table(self, used=None):
        """Lists no page outside the slots that are `used`."""
        if self.case.cache.page_size is None:
            return None
        entries = self._entries if used is None else self._entries.where(used.any(1)[self._entries], -1)
        return entries.to(index_dtype(self.case))

    def slots_of(self, tokens):
        """[pages, page_size]: those that hold one of the `tokens`, which is a bool for each padded key."""
        found = torch.zeros(self.count * self.size + 1, dtype=torch.bool, device=self.device)
        found.index_fill_(0, self.slots.where(tokens, self.count * self.size).flatten(), True)
        return found[:-1].view(self.count, self.size)

    def store(self, values):
        """Gives a cache that holds these padded float32 values as well as it can, and its scales or None."""
        kind, scales = self.case.kind, self._scales(values)
        if scales is not None:
            values = (values / self.each_token(scales)).clamp(-self._largest, self._largest)
        numbers = self._scattered(values.round() if "int8_cache" in kind else values).to(kind.cache_dtype)
        return numbers, self._scattered(scales) if kind.has_token_scales else scales

    def read(self, cache, scales):
        """The padded values that a cache holds, in float64."""
        values = self._gathered(as_integers(cache)).view(cache.dtype).double()
        if scales is not None:
            values = values * self.each_token(self._gathered(scales) if scales.dim() == 3 else scales)
        return values.where(self._keys.exist[..., None, None], 0)

    def given(self, cache, scales, used):
        """As a call gets them: NaN outside the slots that are `used`, and around the cache."""
        values = cache.float().where(used[..., None, None], torch.nan)
        if self.case.cache.layout == "padded":  # by enough to keep rows of single bytes aligned
            values = amid_nan(values, tokens=1, heads=1, channels=16)
        else:
            values = layouts.LAYOUTS[self.case.cache.layout](values)
        numbers = storage(values).nan_to_num(-128) if cache.dtype == torch.int8 else storage(values)
        cache = numbers.to(cache.dtype).as_strided(values.shape, values.stride(), values.storage_offset())
        dynamic = scales is not None and scales.dim() == 3
        return cache, scales.where(used[..., None], torch.nan) if dynamic else scales

    def _table(self):
        """A sequence may begin with the pages of an earlier one, short of those with either's new tokens."""
        case, rng, rows, taken = self.case, self._source.rng, [], 0
        old = [max(kv_len - q_len, 0) for q_len, kv_len in zip(case.q_lens, case.kv_lens, strict=True)]
        for sequence, length in enumerate(case.kv_lens):
            leader = rng.choice([0, rng.randint(0, sequence)])
            shared = min(case.cache.shared_tokens, old[leader], old[sequence]) // self.size * (leader < sequence)
            own = -(-length // self.size) - shared
            rows.append((rows[leader][:shared] if shared else []) + list(range(taken, taken + own)))
            taken += own
        width = max(map(len, rows)) + rng.choice([1, 2, 40])
        table = torch.tensor([row + [-1] * (width - len(row)) for row in rows])
        order = 1 + torch.randperm(taken + 1, generator=torch.Generator().manual_seed(case.seed))
        return order[table].where(table >= 0, -1)

    def _scales(self, values):
        case = self.case
        if not case.kind.has_scaled_cache:
            return None
        if case.kind.has_token_scales:
            scales = (values.abs().amax(-1) + 0.1) / self._largest
        else:
            shape = {"one": (), "head": (case.kv_heads,), "sequence": (len(values), case.kv_heads)}[case.cache.scales]
            scales = (1 + self._source.normal(*shape).abs()) * (0.2 if case.hazards else 0.01)
        return 2 * power_of_two_below(scales) if case.cache.exact_scales else scales

    @staticmethod
    def each_token(scales):
        return scales[:, None, :, None] if scales.dim() == 2 else scales[..., None]

    def _scattered(self, padded):
        """Where sequences share a slot, the first one's token goes there."""
        slots, tokens = self.slots.flatten(), padded.flatten(0, 1)
        tokens = torch.cat([tokens, tokens.new_ones(1, *tokens.shape[1:])])
        owners = slots.new_full((self.count * self.size + 1,), len(slots))
        owners.scatter_reduce_(0, slots, torch.arange(len(slots), device=self.device), "amin")
        return tokens[owners[:-1]].unflatten(0, (self.count, self.size))

    def _gathered(self, by_slot):
        return by_slot.flatten(0, 1)[self.slots.clamp(max=self.count * self.size - 1)]
