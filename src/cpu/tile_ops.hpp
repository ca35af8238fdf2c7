// The operations on tiles that are built once for each instruction set. All other CPU code is built once, for the
// baseline, and reaches SIMD only through this table.
#pragma once

#include <array>
#include <cstdint>
#include <limits>

#include "common/dropout.h"
#include "common/visibility.h"
#include "onchip/onchip.h"

namespace onchip::cpu {

inline constexpr int kMaxLanes = 16;
inline constexpr int kPanelRows = 48;
inline constexpr int kTileKeys = 96;
inline constexpr int kWordKeys = 32;
inline constexpr int kTileWords = kTileKeys / kWordKeys;

template <typename T>
using PerRow = std::array<T, kPanelRows>;

struct RowIndex {
  int batch = 0;
  int token = 0;
  int head = 0;
};

// Row-major float32. Rows are readable up to the next whole vector, and hold zeros there.
struct Matrix {
  float* data = nullptr;
  int64_t stride = 0;

  [[nodiscard]] ONCHIP_INLINE float* row(int64_t index) const { return data + index * stride; }
  [[nodiscard]] ONCHIP_INLINE Matrix from_row(int64_t index) const { return {row(index), stride}; }
};

// Rows in a caller's tensor, of any floating type or INT8; strides are in elements.
struct TensorRows {
  void* data = nullptr;
  int dtype = 0;
  int64_t row_stride = 0;
  int64_t dim_stride = 0;
  const float* scales = nullptr;  // optional: what each row of 8-bit numbers is multiplied by as it is loaded
  int64_t scale_stride = 0;
};

// With sum[i][j] = left(i, k) * right[k][j] added up in the order of k, result[i][j] becomes factor * sum[i][j] or,
// given old_weights, old_weights[i] * result[i][j] + sum[i][j]. Columns are written up to the next whole vector.
struct Product {
  const float* left = nullptr;
  int64_t left_row_stride = 0;
  int64_t left_depth_stride = 0;
  Matrix right;
  Matrix result;
  int rows = 0;
  int columns = 0;
  int depth = 0;
  float factor = 1;
  const float* old_weights = nullptr;
};

// Query rows that are computed together, one in each SIMD lane.
struct Panel {
  int rows = 0;
  int sequence = 0;
  int first_position = 0;  // of the sequence's first query
  Range keys_of_any;
  Range keys_of_all;
  PerRow<RowIndex> index;
  PerRow<int> key_begin;
  PerRow<int> key_end;
  PerRow<int> position;
  PerRow<float> alibi_slope;
  PerRow<DropoutRow> dropout;

  void copy_row(int from, int to) {
    const auto copy = [&](auto&... fields) { ((fields[to] = fields[from]), ...); };
    copy(index, key_begin, key_end, position, alibi_slope, dropout);
  }
};

// One value for each key of a range and each row of a panel, as [key][kPanelRows]: a softmax never crosses lanes.
struct ScoreTile {
  float* data = nullptr;
  Range keys;
};

ONCHIP_CONSTEXPR u32 low_bits(int count) { return static_cast<u32>((u64{1} << clamped(count, 0, kWordKeys)) - 1); }

// Bit i of words[w][row] keeps key keys.begin + kWordKeys * w + i.
struct KeptKeys {
  Range keys;
  std::array<PerRow<u32>, kTileWords> words;

  // Every row then keeps all of `given`.
  void reset(Range given) {
    keys = given;
    for (int word = 0; word < kTileWords; ++word) words[word].fill(low_bits(keys.size() - word * kWordKeys));
  }
};

struct RunningSoftmax {
  PerRow<float> max;
  PerRow<float> sum;  // of exp(score - max)

  void reset() {
    max.fill(kMinusInfinity);
    sum.fill(0);
  }
};

// What the backward pass knows about each row before it sees a key.
struct RowTerms {
  PerRow<float> lse;
  PerRow<float> lse_rest;  // what rounding took from a huge LSE
  PerRow<float> delta;     // out . d_out - d_lse
};

// Over the keys that each row has seen so far.
struct RowSums {
  PerRow<float> probabilities;
  PerRow<float> gradients;  // of the modified scores
  PerRow<float> key_norms;  // weighted by the probabilities, and so a bound on the norm of P K
};

struct DotProduct {
  float sum;
  float magnitude;  // the sum of its terms' absolute values
};

// Values of a function's node, in lines of kPanelRows lanes. A bool is an int32 that holds 0 or 1.
struct Lines {
  void* data = nullptr;
  int stride = 0;  // in values; 0 repeats one line

  template <typename T>
  [[nodiscard]] ONCHIP_INLINE T* line(int index) const {
    return static_cast<T*>(data) + index * stride;
  }
};

// How many of them count. Operations may also write the lanes up to the next multiple of kMaxLanes.
struct LineCount {
  int lines = 0;
  int lanes = 0;
};

// The offset of an index that lies outside its tensor.
inline constexpr int64_t kOutside = std::numeric_limits<int64_t>::min();

// One node that has operands, or is a load.
struct Step {
  int op = 0;
  int type = 0;
  int operand_type = 0;  // of the last operand
  Lines result;
  Lines operands[ONCHIP_MAX_RANK];
  const onchip_tensor* tensor = nullptr;
};

struct TileOps {
  const char* name;
  int lanes;

  void (*load)(const TensorRows& from, int rows, int dim, Matrix to);
  // Writes one row.
  void (*store)(const float* from, float factor, int dim, const TensorRows& to, bool accumulate);
  // To [dim][kPanelRows]; it writes whole vectors both ways.
  void (*transpose)(Matrix from, int rows, int dim, float* to);
  // Writes whole vectors. The largest float stands for NaN and infinity, so that a weight of 0 cancels any norm.
  void (*row_norms)(Matrix matrix, int rows, int dim, float* norms);
  bool (*all_finite)(Matrix matrix, int rows, int dim);

  void (*multiply)(const Product& product);
  // tile[key][row] = factor * keys[key] . rows[row], for panels too small to fill the lanes.
  void (*dot_rows)(Matrix keys, Matrix rows, int row_count, int dim, float factor, ScoreTile tile);
  DotProduct (*dot)(const float* left, const float* right, int dim);

  // Also writes the cap's derivative, if given room for it.
  void (*cap_scores)(const Panel& panel, ScoreTile scores, float softcap, float* derivatives);
  void (*add_alibi)(const Panel& panel, ScoreTile scores);
  void (*add_bias)(const Panel& panel, ScoreTile bias, ScoreTile scores);
  void (*hide_minus_infinity)(const Panel& panel, ScoreTile bias, KeptKeys& kept);
  // Fill the pairs outside a row's range of keys, and those whose bit is 0.
  void (*fill_hidden)(const Panel& panel, ScoreTile tile, float value);
  void (*fill_unkept)(const Panel& panel, const KeptKeys& kept, ScoreTile tile, float value);
  void (*drop)(const Panel& panel, ScoreTile tile, u32 threshold, float kept_factor);
  // Turns scores into exp(score - max), and gives the factor that brings earlier sums to the new max.
  void (*advance_softmax)(const Panel& panel, ScoreTile scores, RunningSoftmax& softmax, PerRow<float>& rescale);
  // Turns scores into probabilities, and the gradients of those into the gradients of the scores.
  void (*differentiate_softmax)(const Panel& panel, const RowTerms& terms, ScoreTile scores, float* gradients);
  // Both tiles hold 0 for hidden pairs. There is a finite norm for each of their keys.
  void (*add_row_sums)(const Panel& panel, ScoreTile probabilities, const float* gradients, const float* key_norms,
                       RowSums& sums);
  // tile[key][row] *= factors[key][row]
  void (*scale_pairs)(const Panel& panel, const float* factors, ScoreTile tile);

  void (*evaluate)(const Step& step, LineCount count);
  // The int64 offsets of the elements at these indices, or kOutside.
  void (*locate)(const onchip_tensor& tensor, const Lines* indices, LineCount count, Lines offsets);
  // Fills line i with values[first + i], which are of an onchip_value_type.
  void (*spread)(const void* values, int type, int first, LineCount count, Lines to);
  // Line i has a bool for each row and key `first_key + i`.
  void (*hide_false)(Lines keeps, int first_key, LineCount count, KeptKeys& kept);
};

namespace baseline {
extern const TileOps kTileOps;
}
namespace avx2 {
extern const TileOps kTileOps;
}
namespace avx512 {
extern const TileOps kTileOps;
}

}  // namespace onchip::cpu
