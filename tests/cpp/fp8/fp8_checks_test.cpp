#include "api/checks.hpp"
#include "support/call_fixture.hpp"

namespace onchip::test {
namespace {

class Fp8Checks : public WithValidCall {
 protected:
  Fp8Checks() {
    quantize_.q = args_.q;
    quantize_.k = args_.k;
    quantize_.v = args_.v;
    prepare(ONCHIP_PRECISION_OF_INPUTS);
  }

  void prepare(onchip_precision precision) {
    quantize_.precision = precision;
    bytes_ = quantized_sizes(quantize_);
    const auto block = [&](size_t bytes) { return zeros({static_cast<int64_t>(bytes)}).data; };
    quantize_.q_out = block(bytes_[0]);
    quantize_.k_out = block(bytes_[1]);
    quantize_.v_out = block(bytes_[2]);
  }

  onchip_status run_quantize() { return onchip_quantize(&quantize_, nullptr); }

  void use_quantized() {
    const auto operands = quantize(quantize_);
    args_.q = operands[0];
    args_.k = operands[1];
    args_.v = operands[2];
  }

  QuantizeArgs quantize_;
  std::array<size_t, 3> bytes_;
};

TEST_F(Fp8Checks, SizesNeedNoDataButMustFitMemory) {
  quantize_.q.data = quantize_.k.data = quantize_.v.data = quantize_.q_out = nullptr;
  EXPECT_EQ(quantized_sizes(quantize_), bytes_);
  EXPECT_TRUE(refused(onchip_quantize_bytes(&quantize_, nullptr), "bytes is null"));
  for (onchip_tensor* input : {&quantize_.q, &quantize_.k, &quantize_.v}) {
    input->shape[0] = input->shape[1] = kMaxTokens;
  }
  EXPECT_TRUE(refused(onchip_quantize_bytes(&quantize_, bytes_.data()), "8-bit attention takes at most 2^44"));
}

TEST_F(Fp8Checks, OutputsNeedAlignedMemoryOfTheirOwn) {
  char* const k_out = static_cast<char*>(quantize_.k_out);
  quantize_.v_out = nullptr;
  EXPECT_TRUE(refused(run_quantize(), "v_out has address 0x0; it must point to " + std::to_string(bytes_[2])));
  quantize_.v_out = k_out + 8;
  EXPECT_TRUE(refused(run_quantize(), "aligned to 16"));
  quantize_.v_out = k_out + bytes_[1] - 16;
  EXPECT_TRUE(refused(run_quantize(), "overlaps k_out"));
  quantize_.v_out = quantize_.v.data;
  EXPECT_TRUE(refused(run_quantize(), " overlaps "));
}

TEST_F(Fp8Checks, AGpuQuantisesReadable16BitInputsIntoAlignedBlocks) {
  quantize_.q.device = quantize_.k.device = quantize_.v.device = 0;
  quantize_.q_out = reinterpret_cast<void*>(128);
  EXPECT_TRUE(refused(run_quantize(), "aligned to 256"));
  quantize_.q_out = quantize_.k_out = quantize_.v_out = nullptr;
  shift(quantize_.v, 8);
  const auto measure = [&] { return onchip_quantize_bytes(&quantize_, bytes_.data()); };
  EXPECT_TRUE(refused(measure(), "v has address", ONCHIP_UNREADABLE_LAYOUT));
  quantize_.q.dtype = quantize_.k.dtype = quantize_.v.dtype = ONCHIP_FLOAT32;
  EXPECT_TRUE(refused(measure(), "q has dtype float32", ONCHIP_UNSUPPORTED));
}

TEST_F(Fp8Checks, TheQuantiserVerifiesSequences) {
  pack({0, 2, 7}, {0, 4, 10});
  quantize_.q = args_.q;
  quantize_.k = args_.k;
  quantize_.v = args_.v;
  quantize_.cu_seqlens_q = args_.cu_seqlens_q;
  quantize_.cu_seqlens_k = args_.cu_seqlens_k;
  EXPECT_TRUE(refused(run_quantize(), "cu_seqlens_q[2] is 7"));
}

TEST_F(Fp8Checks, OperandsComeTogetherAndGiveAnyFloat) {
  const onchip_tensor plain_v = args_.v;
  args_.precision = ONCHIP_PRECISION_FP8;
  EXPECT_TRUE(api::check(&args_, api::Purpose::kRun).quantizes);
  use_quantized();
  EXPECT_FALSE(api::check(&args_, api::Purpose::kRun).quantizes);
  args_.k.strides[1] = INT64_MIN;
  for (const int dtype : {ONCHIP_FLOAT32, ONCHIP_FLOAT16, ONCHIP_BFLOAT16}) {
    EXPECT_EQ(run_with(args_.out.dtype, dtype), ONCHIP_OK) << onchip_last_error();
  }
  EXPECT_TRUE(refused(run_with(args_.out.dtype, ONCHIP_QUANTIZED), "out has dtype quantized"));
  EXPECT_TRUE(refused(run_with(args_.v, plain_v), "v has dtype bfloat16; it must be quantized"));
  EXPECT_TRUE(refused(run_with(args_.k.data, nullptr), "k has address 0x0"));
  EXPECT_TRUE(refused(run_with(args_.lse.data, static_cast<char*>(args_.v.data) + bytes_[2] - 4), "overlaps v"));
  EXPECT_TRUE(refused(run_with(args_.k.dtype, ONCHIP_QUANTIZED_INT8), "k has dtype quantized_int8"));
}

TEST_F(Fp8Checks, APrecisionMustAgreeWithTheOperands) {
  args_.precision = ONCHIP_PRECISION_INT8;
  EXPECT_EQ(api::check(&args_, api::Purpose::kRun).qk_type, kInt8);
  use_quantized();
  EXPECT_TRUE(
      refused(run_with(args_.precision, ONCHIP_PRECISION_INT8), "precision is INT8, but q was quantised to FP8"));
  prepare(ONCHIP_PRECISION_INT8);
  use_quantized();
  EXPECT_EQ(args_.q.dtype, ONCHIP_QUANTIZED_INT8);
  args_.precision = ONCHIP_PRECISION_OF_INPUTS;
  EXPECT_EQ(api::check(&args_, api::Purpose::kRun).qk_type, kInt8);
  EXPECT_TRUE(
      refused(run_with(args_.precision, ONCHIP_PRECISION_FP8), "precision is FP8, but q was quantised to INT8"));
  quantize_.precision = 3;
  EXPECT_TRUE(refused(run_quantize(), "precision is 3"));
}

TEST_F(Fp8Checks, PlainE4M3NeedsItsThreeDescales) {
  const onchip_tensor descale = zeros({1, 1}, ONCHIP_FLOAT32);
  EXPECT_TRUE(refused(run_with(args_.k_descale, descale), "k_descale is given, but q has dtype bfloat16"));
  args_.q.dtype = args_.k.dtype = args_.v.dtype = ONCHIP_FLOAT8_E4M3;
  args_.q_descale = args_.k_descale = args_.v_descale = descale;
  const Attention problem = api::check(&args_, api::Purpose::kRun);
  EXPECT_TRUE(problem.descaled() && problem.qk_type == kE4M3 && !problem.quantizes);
  EXPECT_TRUE(refused(run_with(args_.v_descale, onchip_tensor{}), "v_descale is missing"));
  EXPECT_TRUE(refused(run_with(args_.q_descale, zeros({7, 1}, ONCHIP_FLOAT32)), "[batch or sequences, kv_heads]"));
  EXPECT_TRUE(refused(run_with(args_.precision, ONCHIP_PRECISION_FP8), "give no precision"));
  EXPECT_TRUE(refused(run_with(args_.mask, zeros({1, 1, 3, 5}, ONCHIP_BOOL)), "float8_e4m3 inputs takes no mask"));
}

TEST_F(Fp8Checks, RefusesByNameWhatEightBitsLack) {
  const auto expect_refusals = [&](const std::string& cause) {
    EXPECT_EQ(run_with(args_.mask, zeros({1, 1, 3, 5}, ONCHIP_BOOL)), ONCHIP_OK) << onchip_last_error();
    EXPECT_TRUE(refused(run_with(args_.dropout, 0.5), "8-bit attention has no dropout"));
    EXPECT_TRUE(refused(run_with(args_.bias, zeros({1, 1, 3, 5})), "8-bit attention takes no bias"));
    const BackwardArgs gradients(args_);
    EXPECT_TRUE(refused(onchip_backward(&gradients, nullptr, 0, nullptr), cause + "; 8-bit attention has no backward"));
  };
  args_.precision = ONCHIP_PRECISION_FP8;
  expect_refusals("precision is FP8");
  args_.precision = ONCHIP_PRECISION_INT8;
  expect_refusals("precision is INT8");
  args_.precision = ONCHIP_PRECISION_OF_INPUTS;
  use_quantized();
  expect_refusals("q has dtype quantized");
}

}  // namespace
}  // namespace onchip::test
