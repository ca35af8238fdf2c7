#include <cmath>

#include "api/checks.hpp"
#include "api/host_reader.hpp"

namespace onchip::api {
namespace {

// The tokens of each sequence: between its offsets or, in a batch that is not packed, all of them.
class Spans {
 public:
  Spans(const char* name, const View& offsets, int sequences, const char* tensor, int tokens, HostReader& reader)
      : packed_(offsets.present()), tokens_(tokens) {
    if (!packed_) return;
    offsets_ = reader.read({offsets.as<const int32_t>(), sequences + 1, 1, offsets.batch_stride});
    int previous = 0;
    for (int i = 0; reader.reads() && i <= sequences; ++i) {
      const int offset = offsets_.at(i);
      if (offset < previous) {
        refuse(
            {Name{name, i}, " is ", offset, "; it must be at least ", previous, i == 0 ? "" : ", the entry before it"});
      }
      if (offset > tokens) {
        refuse({Name{name, i}, " is ", offset, "; it must be at most ", tokens, ", the number of tokens in ", tensor});
      }
      previous = offset;
    }
  }

  [[nodiscard]] Range of(int sequence) const {
    return packed_ ? Range{offsets_.at(sequence), offsets_.at(sequence + 1)} : Range{0, tokens_};
  }

 private:
  bool packed_;
  int tokens_;
  Table offsets_;
};

class CacheContents {
 public:
  CacheContents(const Pages& pages, const CacheScales& scales, int sequences, int kv_heads, HostReader& reader)
      : pages_(pages),
        lengths_(reader.read({pages.lengths, sequences, pages.lengths == nullptr ? 0 : 1, pages.lengths_stride})) {
    const int width = pages.table == nullptr ? 0 : pages.size.ceil(pages.capacity);
    table_ = reader.read({pages.table, sequences, width, pages.table_stride, pages.entry_stride});
    if (!scales.k.present() || scales.dynamic) return;
    const auto read = [&](const View& scale) {
      return reader.read({scale.as<const int32_t>(), scale.batch_stride == 0 ? 1 : sequences, kv_heads,
                          scale.batch_stride, scale.head_stride});
    };
    k_scales_ = read(scales.k);
    if (scales.v.present()) v_scales_ = read(scales.v);
  }

  [[nodiscard]] int length(int sequence) const {
    const int length = lengths_.at(sequence);
    if (length < 0) refuse({Name{"kv_lens", sequence}, " is ", length, "; it must be at least 0"});
    if (length > pages_.capacity) {
      refuse({Name{"kv_lens", sequence}, " is ", length, ", which is past the last page; it must be at most ",
              pages_.capacity, ", the tokens that the pages of a sequence hold"});
    }
    return length;
  }

  void check_scales(int sequence) const {
    check_scales("k_scale", k_scales_, sequence);
    check_scales("v_scale", v_scales_, sequence);
  }

  // What a call needs in order to read or write these keys of a sequence.
  void check_keys(int sequence, Range keys) const {
    if (keys.size() == 0) return;
    check_scales(sequence);
    if (pages_.table == nullptr) return;
    for (int index = pages_.size.floor(keys.begin); index < pages_.size.ceil(keys.end); ++index) {
      const int page = table_.at(sequence, index);
      if (pages_.checked(page) < 0) {
        refuse({"page_table[", sequence, ", ", index, "] is ", page, "; it must be at least 0 and less than ",
                pages_.count, ", the number of pages in k_cache"});
      }
    }
  }

 private:
  static void check_scales(const char* name, const Table& scales, int sequence) {
    for (int head = 0; head < scales.columns; ++head) {
      const auto scale = scales.at<float>(scales.rows == 1 ? 0 : sequence, head);
      if (!std::isfinite(scale) || scale <= 0) {
        refuse({name, " is ", double{scale}, " for KV head ", head, " of sequence ", sequence,
                "; a static scale must be positive and finite"});
      }
    }
  }

  const Pages& pages_;
  Table lengths_, table_, k_scales_, v_scales_;
};

void check_position(const Table& positions, int sequence, int first_token, int token, int limit) {
  const int position = positions.at(positions.rows == 1 ? 0 : sequence, token);
  if (position < 0 || position >= limit) {
    refuse({"positions holds ", position, " for new token ", token - first_token, " of sequence ", sequence,
            "; it must be at least 0 and less than ", limit, ", the number of positions in rotary_cos"});
  }
}

// Calls use(key) for each listed key that its query sees.
template <typename Use>
void check_indices(const Attention& problem, int sequence, Range tokens, int keys, HostReader& reader, Use use) {
  const View& indices = problem.indices;
  for (int head = 0; head < (indices.head_stride == 0 ? 1 : problem.kv_heads); ++head) {
    const Table lists = reader.read({indices.as<const int32_t>() + indices.offset(sequence, tokens.begin, head),
                                     tokens.size(), problem.top_k, indices.token_stride, indices.dim_stride});
    for (int row = 0; reader.reads() && row < tokens.size(); ++row) {
      const Range seen = problem.visibility.keys_of(row, {tokens.size(), keys});
      for (int place = 0; place < problem.top_k; ++place) {
        const int key = lists.at(row, place);
        if (key < -1 || key >= keys) {
          refuse({"indices holds ", key, " for query ", row, " of sequence ", sequence, "; it must be less than ", keys,
                  ", the keys of that sequence, and at least 0, or -1 for none"});
        }
        if (seen.contains(key)) use(key);
      }
    }
  }
}

void check_slots(const Append& problem, const CacheContents& cache, const Table& positions, HostReader& reader) {
  const View& given = problem.slots;
  const int words = element_bytes(given.dtype) / 4;
  const int64_t slots = int64_t{problem.cache.pages.count} * problem.cache.pages.size.value();
  for (int sequence = 0; sequence < problem.batch; ++sequence) {
    const Table own = reader.read({given.as<const int32_t>() + words * given.offset(sequence, 0, 0), problem.tokens,
                                   words, words * given.token_stride, 1});
    for (int token = 0; reader.reads() && token < problem.tokens; ++token) {
      const int64_t slot = words == 2 ? own.at<int64_t>(token) : own.at(token);
      if (slot == -1) continue;
      if (slot < 0 || slot >= slots) {
        refuse({"slots holds ", slot, " for new token ", token, "; it must be less than ", slots,
                ", the tokens that k_cache holds, and at least 0, or -1 to skip the token"});
      }
      cache.check_scales(sequence);
      if (problem.positions.present()) check_position(positions, sequence, 0, token, problem.rotary_positions);
    }
  }
}

}  // namespace

void check_contents(const Attention& problem, void* stream) {
  if (!problem.packed() && !problem.indices.present()) return;
  HostReader reader(problem.device, stream);
  const Spans queries("cu_seqlens_q", problem.cu_seqlens_q, problem.batch, "q", problem.q_tokens, reader);
  const Spans keys("cu_seqlens_k", problem.cu_seqlens_k, problem.batch, "k", problem.kv_tokens, reader);
  for (int sequence = 0; problem.indices.present() && reader.reads() && sequence < problem.batch; ++sequence) {
    check_indices(problem, sequence, queries.of(sequence), keys.of(sequence).size(), reader, [](int /*key*/) {});
  }
}

void check_contents(const Paged& problem, void* stream) {
  const Attention& attention = problem.attention;
  HostReader reader(attention.device, stream);
  const Spans queries("cu_seqlens_q", attention.cu_seqlens_q, attention.batch, "q", attention.q_tokens, reader);
  const CacheContents cache(problem.pages, problem.scales, attention.batch, attention.kv_heads, reader);
  if (!reader.reads()) return;
  for (int sequence = 0; sequence < attention.batch; ++sequence) {
    const Lengths lengths{queries.of(sequence).size(), cache.length(sequence)};
    if (attention.tree_mask.present() && lengths.queries > attention.tree_tokens) {
      refuse({"sequence ", sequence, " has ", lengths.queries, " new tokens, but mask covers ", attention.tree_tokens});
    }
    if (attention.indices.present()) {
      const auto check_key = [&](int key) { cache.check_keys(sequence, {key, key + 1}); };
      check_indices(attention, sequence, queries.of(sequence), lengths.keys, reader, check_key);
    } else if (lengths.queries > 0) {
      cache.check_keys(sequence, attention.visibility.keys_of_any({0, lengths.queries}, lengths));
    }
  }
}

void check_contents(const Append& problem, void* stream) {
  HostReader reader(problem.device, stream);
  const Spans spans("cu_seqlens", problem.cu_seqlens, problem.batch, "k", problem.tokens, reader);
  const CacheContents cache(problem.cache.pages, problem.cache.scales, problem.batch, problem.kv_heads, reader);
  const View& given = problem.positions;
  const Table positions = reader.read({given.as<const int32_t>(), problem.packed ? 1 : problem.batch,
                                       given.present() ? problem.tokens : 0, given.batch_stride, given.token_stride});
  if (!reader.reads()) return;
  if (problem.slots.present()) return check_slots(problem, cache, positions, reader);
  for (int sequence = 0; sequence < problem.batch; ++sequence) {
    const int length = cache.length(sequence);
    const Range tokens = spans.of(sequence);
    if (length == 0 || tokens.size() == 0) continue;  // a length of 0 pads the batch of a captured graph
    if (length < tokens.size()) {
      refuse({Name{"kv_lens", sequence}, " is ", length, "; it counts the ", tokens.size(),
              " new tokens, so it must be at least that, or 0 to skip the sequence"});
    }
    cache.check_keys(sequence, {length - tokens.size(), length});
    if (given.present()) {
      for (int token = tokens.begin; token < tokens.end; ++token) {
        check_position(positions, sequence, tokens.begin, token, problem.rotary_positions);
      }
    } else if (problem.rotary_pairs > 0 && length > problem.rotary_positions) {
      refuse({Name{"kv_lens", sequence}, " is ", length, "; it must be at most ", problem.rotary_positions,
              ", the number of positions in rotary_cos"});
    }
  }
}

}  // namespace onchip::api
