// What a row's dS should add up to: d_lse times the keys' share of the softmax, plus out . d_out times the sink's.
#pragma once

#include "common/element.cuh"
#include "portable/backward/params.h"
#include "ptx/global.cuh"
#include "ptx/math.cuh"

namespace onchip {

ONCHIP_INLINE float true_sum(const PostprocessParams::Sinks& rows, const View& d_lses, RowIndex at) {
  if (!d_lses.present() && !rows.sinks.present()) return 0;
  const float lse = rows.lse.as<const float>()[at.in(rows.lse)];
  const float d_lse = d_lses.present() ? d_lses.as<const float>()[at.in(d_lses)] : 0;
  if (lse == kMinusInfinity) return 0;
  if (!rows.sinks.present()) return d_lse;
  const float sink = rows.sinks.as<const float>()[at.head * rows.sinks.head_stride];
  const float share = is_all_sink(lse, sink) ? 1 : ptx::exp2((sink - lse) * kLog2e);
  const float delta = ptx::load_relaxed(rows.delta.as<const float>() + at.in(rows.delta));
  return share * (delta + d_lse) + (1 - share) * d_lse;
}

}  // namespace onchip
