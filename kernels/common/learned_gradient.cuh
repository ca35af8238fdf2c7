// Chooses what the bias_gradient kernel of either architecture computes.
#pragma once

#include "common/bias_gradient.cuh"
#include "common/captured_gradient.cuh"

namespace onchip {

template <auto kConfig, typename Params, typename Products>
using GradientWarp =
    typename Either<kConfig.load.present(), CapturedGradientWarp<kConfig.score, kConfig.load, Params, Products>,
                    BiasGradientWarp<kConfig.dtype, kConfig.score, Params, Products>>::Type;

}  // namespace onchip
