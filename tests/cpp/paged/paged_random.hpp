// Seeded random steps of serving.
#pragma once

#include <vector>

#include "gpu/plan/paged_plan.hpp"
#include "support/plan_random.hpp"
#include "support/plan_reference.hpp"

namespace onchip::plan_test {

// Decoded tokens, speculated ones and chunks of prompts, with empty sequences, stray queries and wrong hints. Bad
// offsets come with bad lengths.
class RandomStep {
 public:
  explicit RandomStep(int seed, Offsets offsets = Offsets::kSound) : random_(seed) {
    machine = {.sms = random_.pick({1, 7, 78, 132, 132})};
    const int batch = random_.one_in(6) ? random_.between(30, 300) : random_.between(1, 6);
    const int page_size = random_.pick({1, 2, 5, 16, 16, 24, 64, 100, 256});
    const int capacity = round_up(batch > 6 ? 300 : random_.pick({1, 300, 3000, 40'000}), page_size);
    const int kv_heads = random_.pick({1, 2, 3, 4, 8, 11});
    const int group = kv_heads == 1 ? random_.pick({1, 7, 48, 71}) : random_.pick({1, 2, 4, 5});
    const int dim = random_.pick({32, 64, 80, 128, 128, 256});
    Attention attention = dense_problem(batch, {queries(), capacity}, kv_heads * group, kv_heads, dim, dim);
    attention.visibility = random_.one_in(2) ? Visibility{.right = 0} : random_.visibility(capacity);
    attention.deterministic = random_.one_in(3);
    if (random_.one_in(2)) attention.max_kv_len = random_.between(1, capacity);
    if (random_.one_in(2)) pack(attention);
    for (int i = 0; i < batch; ++i) lengths.push_back(random_.one_in(8) ? capacity : random_.length(capacity));
    if (offsets == Offsets::kBad) {
      random_.spoil(starts_, attention.q_tokens);
      random_.spoil(lengths, capacity);
    }
    paged = paged_problem(attention, page_size,
                          static_cast<CacheFormat>(random_.pick({kPlainCache, kStaticFp8Cache, kDynamicFp8Cache})));
    paged.pages.lengths = lengths.data();
    paged.pages.lengths_stride = 1;
    paged.share_prefixes = random_.one_in(3);
  }
  RandomStep(const RandomStep&) = delete;
  RandomStep& operator=(const RandomStep&) = delete;

  // Numbered through the batch. The offsets must be sound.
  [[nodiscard]] Range queries_of(int sequence) const {
    const int each = paged.attention.q_tokens;
    return starts_.empty() ? shifted({0, each}, sequence * each) : Range{starts_[sequence], starts_[sequence + 1]};
  }

  Paged paged;
  Machine machine;
  std::vector<int> lengths;

 private:
  int queries() { return random_.one_in(2) ? 1 : random_.length(random_.pick({5, 5, 20, 150})); }

  void pack(Attention& attention) {
    const auto stray = [&] { return random_.one_in(4) ? random_.between(1, 5) : 0; };
    starts_ = {stray()};
    attention.max_q_len = 1;
    for (int i = 0; i < attention.batch; ++i) {
      const int own = queries();
      starts_.push_back(starts_.back() + own);
      if (!random_.one_in(4)) attention.max_q_len = std::max(attention.max_q_len, own);
    }
    attention.q_tokens = starts_.back() + stray();
    attention.cu_seqlens_q = {.data = starts_.data(), .dtype = ONCHIP_INT32, .batch_stride = 1};
  }

  Random random_;
  std::vector<int> starts_;
};

// What the workers of the decode kernel do with one set of heads of one sequence.
struct DecodedSet {
  PartList list{};
  std::vector<DecodePart> parts;  // in the order of the workers
};

// Indexed as the kernel's lists are. Every worker is asked about every sequence that reaches into its share.
inline std::vector<DecodedSet> decoded_sets(const DecodeWork& work) {
  std::vector<int> starts{0};
  for (int i = 0; i < work.sequences.count; ++i) starts.push_back(starts.back() + work.at(i).cost * work.sets);
  const int share = work.workers.ceil(starts.back());
  std::vector<DecodedSet> sets(static_cast<size_t>(work.sequences.count) * work.sets);
  for (int i = 0; i < std::ssize(sets); ++i) {
    sets[i].list = work.list(work.at(i / work.sets), starts[i / work.sets], share, i % work.sets);
  }
  for (int worker = 0; worker < work.workers.value(); ++worker) {
    for (int i = 0; i < work.sequences.count; ++i) {
      if (overlap({starts[i], starts[i + 1]}, shifted({0, share}, worker * share)).size() == 0) continue;
      for (int at = std::max(worker * share - starts[i], 0),
               end = std::min(worker * share + share, starts[i + 1]) - starts[i];
           at < end;) {
        const DecodePart part = work.first_part(work.at(i), {at, end}, worker);
        if (part.steps.size() > 0) sets.at(i * work.sets + part.set).parts.push_back(part);
        at = part.next;
      }
    }
  }
  return sets;
}

}  // namespace onchip::plan_test
