// How both backends choose the centres, the rotation and the scales of the operands in quantized.h. They follow the
// same steps in different arithmetic, so their operands are equally close to the inputs, but not equal.
#pragma once

#include "common/quantized.h"
#include "common/rotation.h"

namespace onchip::recipe {

inline constexpr float kLargestE4M3 = 448;

ONCHIP_CONSTEXPR float largest_of(int type) { return type == kInt8 ? 127 : kLargestE4M3; }

ONCHIP_CONSTEXPR bool is_finite(float x) { return x - x == 0; }

// An exact division would cost a GPU ten instructions and a branch.
ONCHIP_INLINE float quotient(float a, float b) {
#ifdef __CUDACC__
  return __fdividef(a, b);
#else
  return a / b;
#endif
}

ONCHIP_CONSTEXPR float power_of_two(int exponent) { return __builtin_bit_cast(float, (exponent + 127) << 23); }

// V's centre. Any vector gives exact attention, so a sample of the keys will do, and the tensors are read only once.
// Each channel is averaged over groups of samples, leaving out what is not finite; a mean of nothing is 0.

inline constexpr int kSampleGroups = 8;
inline constexpr int kMostSamplesPerGroup = 32;

struct Samples {
  int keys = 0;  // at least 1; a short sequence has its keys taken several times

  [[nodiscard]] ONCHIP_CONSTEXPR int per_group() const { return 1 << log2_per_group(); }

  [[nodiscard]] ONCHIP_CONSTEXPR int key(int group, int sample) const {
    return static_cast<int>(i64{2 * (group * per_group() + sample) + 1} * keys / kSampleGroups >>
                            (log2_per_group() + 1));
  }

 private:
  [[nodiscard]] ONCHIP_CONSTEXPR int log2_per_group() const { return keys < 2048 ? 3 : keys < 4096 ? 4 : 5; }
};

// The median of the groups' means and 0, which one huge value cannot move. Sorts `means`.
ONCHIP_CONSTEXPR float centre_of(float* means) {
  for (int sorted = 1; sorted < kSampleGroups; ++sorted) {
    for (int i = sorted; i > 0; --i) {
      const float low = min(means[i - 1], means[i]);
      means[i] = max(means[i - 1], means[i]);
      means[i - 1] = low;
    }
  }
  return clamped(0.0F, means[kSampleGroups / 2 - 1], means[kSampleGroups / 2]);
}

// K's centres. Each block takes out the mean of a sample of its keys. A mask shows a row the start or the end of a
// block, and the rest may hold anything. So if the sample is mixed, each key chooses among the mean, the block's first
// key, its last key and the origin. A sample whose squared length is not finite counts as zeros, and makes it mixed.

inline constexpr int kKeySamples = 16;

// From the first key that exists to the last.
ONCHIP_CONSTEXPR int sampled_key(int sample, int missing) {
  return missing + (kQuantizedBlockKeys - 1 - missing) * sample / (kKeySamples - 1);
}

// The squared distances from a key to each Centre.
struct Distances {
  float to[kCentres];

  // Whether another centre would serve this sample far better. `nearest` is the least distance of any to the mean.
  [[nodiscard]] ONCHIP_CONSTEXPR bool is_apart(int sample, float nearest) const {
    const float own = to[kMeanKey];
    return own > 2 * to[kNoCentre] || own > 8 * nearest || (sample > 0 && own > 8 * to[kFirstKey]) ||
           (sample < kKeySamples - 1 && own > 8 * to[kLastKey]);
  }

  // A key that is a centre itself takes that. Its query does not: one key says nothing of what the others share.
  [[nodiscard]] ONCHIP_CONSTEXPR KeyScale choose(bool is_first, bool is_last) const {
    return KeyScale::of(nearest(kCentres), nearest(is_first ? kFirstKey : is_last ? kLastKey : kCentres));
  }

  [[nodiscard]] ONCHIP_CONSTEXPR int nearest(int excluded) const {
    int best = kNoCentre;
    float least = to[kNoCentre];
    for (int centre = 0; centre < kNoCentre; ++centre) {
      if (centre != excluded && to[centre] < least) best = centre, least = to[centre];
    }
    return best;
  }
};

// From the sums of the samples' distances. A mean that is within its own sampling noise would only add to the error.
ONCHIP_CONSTEXPR bool mean_stands_out(float to_origin, float to_mean) {
  return to_origin > to_mean * (1 + 2.0F / kKeySamples);
}

// A dense mask may show a row only keys that were not sampled. So a block is also mixed if its shortest key is far
// shorter than a mean that stands out. The sums differ by the mean's own squared length for each sample.
ONCHIP_CONSTEXPR bool mean_is_too_long(float shortest_to_origin, float to_origin, float to_mean) {
  return mean_stands_out(to_origin, to_mean) && 4 * kKeySamples * shortest_to_origin < to_origin - to_mean;
}

// Scales of Q and K. How well a row rounds to E4M3 depends on where its scale puts it between two powers of two. So
// each row tries a few phases, which take its largest magnitude to 448 or somewhat less, and keeps the one with the
// least squared error. A block of K takes the phase of the row that holds its largest magnitude, since long keys draw
// the most weight.

inline constexpr int kPhases = 3;

// The widest rows gain least, since their errors average out, and the tensor cores would wait for them longest.
ONCHIP_CONSTEXPR bool queries_try_phases(int type, int depth) { return type == kE4M3 && depth <= 128; }

ONCHIP_CONSTEXPR float phase(int index) { return index == 0 ? 1.0F : index == 1 ? 0.796875F : 0.625F; }

// A row's largest magnitude with its phase in the lowest bits. A block's peak is the one with the largest `bits`. A row
// that is not all finite has a peak of 0, and is stored as NaN: in its numbers in E4M3, and in its scale in INT8.
struct Peak {
  u32 bits = 0;

  static ONCHIP_CONSTEXPR Peak of(float magnitude, int phase_index) {
    return {(__builtin_bit_cast(u32, magnitude) & ~3U) | static_cast<u32>(phase_index)};
  }

  // Never so small that a scale could fall below its bound, even after fitted_scale() has taken a sixteenth off.
  [[nodiscard]] ONCHIP_CONSTEXPR float magnitude() const {
    return max(__builtin_bit_cast(float, bits & ~3U), 1.125F * kLargestE4M3 * kLeastQuantizedScale);
  }

  [[nodiscard]] ONCHIP_CONSTEXPR float top(int type) const {
    return largest_of(type) * phase(static_cast<int>(bits & 3));
  }

  // What values are multiplied by before they are rounded.
  [[nodiscard]] ONCHIP_INLINE float gain(int type) const { return quotient(top(type), magnitude()); }
};

// Whether rows of K with these largest magnitudes need scales of their own: lest the smaller turn subnormal in E4M3, or
// round worse in INT8 than they would in E4M3.
ONCHIP_CONSTEXPR bool keys_are_uneven(int type, Peak least, Peak most) {
  return most.magnitude() > (type == kInt8 ? 5.0F : 1024.0F) * least.magnitude();
}

// In E4M3, the error that lies along a row itself matters most, because a large score comes from a query and a key that
// point the same way. With x a value times its gain, `drift` sums (stored - x) * x, and `squares` sums x * x.
ONCHIP_INLINE float excess(float drift, float squares) {
  return squares > 0 && is_finite(drift) ? clamped(quotient(drift, squares), -0.0625F, 0.0625F) : 0;
}

// The scale that takes this error back, from the sums over a row of Q, or over the finite rows of a block of K.
ONCHIP_INLINE float fitted_scale(float gain, float drift, float squares) {
  return quotient(1, gain * (1 + excess(drift, squares)));
}

// A row of K has no scale of its own, so some of its channels make up for the others: they are multiplied by
// compensation() before they are rounded, with the drift of the others and their own squares. That adds error in other
// directions, so it is done only in part.
ONCHIP_CONSTEXPR bool compensates(int channel) { return channel % 8 >= 6; }

ONCHIP_INLINE float compensation(float drift, float squares) { return 1 - 0.625F * excess(drift, squares); }

// V. A key with a value that is further than this from its centre, or is not finite, gives NaN to the rows that see it.
inline constexpr float kLargestValue = kLargestE4M3 * (i64{1} << kMostValueExponent);

// The least for which `magnitude` is at most 448 * 2^exponent. The sum carries if the mantissa is above 448's.
ONCHIP_CONSTEXPR int value_exponent(float magnitude) {
  return max(((__builtin_bit_cast(int, magnitude) + 0x1fffff) >> 23) - 127 - 8, kLeastValueExponent);
}

// Likewise, from the least and the most exponent of a block's keys. Keys of zeros do not count.
ONCHIP_CONSTEXPR bool values_are_uneven(int least, int most) { return most - least > 9; }

// A key that is far from its centre can take all of a row's weight, and then no other key averages out the error of its
// value. So an even block of V tries many phases on the values of its long keys, and keeps the one with the least
// weighted squared error. Their error falls by about a tenth, and that of the others stays as it was on average.
inline constexpr int kValuePhases = 32;

// What it adds to the block's exponent.
ONCHIP_CONSTEXPR float value_phase(int index) { return static_cast<float>(index) / kValuePhases; }

// From the lengths of a group's keys. It grows from where the longest exceeds their mean by a quarter.
ONCHIP_INLINE u8 weight_of_long_key(float longest, float sum) {
  const float weight = 16 * (quotient(longest, sum) * kKeysInGroup - 1.1875F);
  return weight > 0 ? static_cast<u8>(min(weight, 255.0F)) : 0;
}

// A sequence's first key stands for its group. It is the usual sink, and being a centre itself it has no length.
ONCHIP_CONSTEXPR LongKey first_key_of_sequence(int missing) { return {static_cast<u8>(missing % kKeysInGroup), 64}; }

}  // namespace onchip::recipe
