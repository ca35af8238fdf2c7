// Programs built against the first release of onchip.h, whose structs are shorter.
#include <cstring>

#include "api/checks.hpp"
#include "call_fixture.hpp"

namespace onchip::test {
namespace {

struct FirstAttentionArgs {
  size_t struct_size;
  onchip_tensor q, k, v, out, lse, cu_seqlens_q, cu_seqlens_k;
  int64_t max_seqlen_q, max_seqlen_k;
  double scale;
  int32_t causal;
  int64_t window_left, window_right, chunk;
  double softcap;
  onchip_tensor alibi_slopes, sinks;
  double dropout;
  uint64_t dropout_seed;
  onchip_tensor dropout_seed_tensor;
  int32_t deterministic;
};

struct FirstBackwardArgs {
  size_t struct_size;
  const onchip_attention_args* forward;
  onchip_tensor d_out, d_lse, d_q, d_k, d_v, d_sinks;
  int32_t accumulate;
};

// Zeros up to the end of the last field, and garbage in the padding and in the memory that follow it.
template <typename Old, typename Current>
class OldStruct {
 public:
  explicit OldStruct(size_t last_field) {
    std::memset(bytes_, 0xAB, sizeof bytes_);
    std::memset(bytes_, 0, last_field + sizeof(int32_t));
    (*this)->struct_size = sizeof(Old);
  }

  Old* operator->() { return reinterpret_cast<Old*>(bytes_); }
  [[nodiscard]] const Current* get() const { return reinterpret_cast<const Current*>(bytes_); }

 private:
  alignas(Current) unsigned char bytes_[sizeof(Current)];
};

class FirstRelease : public WithValidCall {
 protected:
  FirstRelease() {
    old_->q = args_.q;
    old_->k = args_.k;
    old_->v = args_.v;
    old_->out = args_.out;
    old_->lse = args_.lse;
    old_->window_left = ONCHIP_OPEN;
    old_->causal = old_->deterministic = 1;
  }

  OldStruct<FirstAttentionArgs, onchip_attention_args> old_{offsetof(FirstAttentionArgs, deterministic)};
};

TEST_F(FirstRelease, ForwardRuns) {
  attention(*old_.get());
  EXPECT_FLOAT_EQ(*static_cast<float*>(args_.lse.data), std::log(3.0F));
  EXPECT_TRUE(api::check(old_.get(), api::Purpose::kRun).deterministic);
  old_->struct_size -= 8;
  EXPECT_TRUE(refused(onchip_attention(old_.get(), nullptr, 0, nullptr), "as set by onchip_attention_args_init"));
}

TEST_F(FirstRelease, BackwardRunsWithAForwardOfEitherSize) {
  OldStruct<FirstBackwardArgs, onchip_backward_args> gradients(offsetof(FirstBackwardArgs, accumulate));
  gradients->d_out = zeros({2, 3, 4, 16});
  gradients->d_q = filled({2, 3, 4, 8}, {5.0F});
  const auto* first_gradient = static_cast<float*>(gradients->d_q.data);
  gradients->forward = old_.get();
  gradients->accumulate = 1;
  backward(*gradients.get());
  EXPECT_EQ(*first_gradient, 5);
  gradients->forward = &args_;
  gradients->accumulate = 0;
  backward(*gradients.get());
  EXPECT_EQ(*first_gradient, 0);
}

}  // namespace
}  // namespace onchip::test
