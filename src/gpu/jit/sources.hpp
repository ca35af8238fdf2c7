// The source that specialises a kernel on its config: two lines, after the code of any functions.
#pragma once

#include <variant>

#include "gpu/runtime.hpp"
#include "portable/append/params.h"
#include "portable/backward/params.h"
#include "portable/combine/params.h"
#include "portable/decode/params.h"
#include "portable/mask/function_params.h"
#include "portable/mask/list_blocks_params.h"
#include "portable/mask/params.h"
#include "portable/quantize/params.h"
#include "portable/unpage/params.h"
#include "sm80/backward/params.h"
#include "sm80/forward/params.h"
#include "sm90/backward/bias_gradient_params.h"
#include "sm90/backward/config.h"
#include "sm90/forward/config.h"
#include "sm90/mla/params.h"
#include "sm90/probe/params.h"

namespace onchip::cuda {

using KernelConfig =
    std::variant<ForwardConfig, BackwardConfig, BiasGradientConfig, PreprocessConfig, PostprocessConfig, CombineConfig,
                 DecodeConfig, DecodeCombineConfig, PrefixConfig, UnpageConfig, AppendConfig, ValueCentresConfig,
                 QuantizeQueriesConfig, QuantizeConfig, PrepareMaskConfig, ListBlocksConfig, AlignBiasConfig,
                 ScreenKeysConfig, ProbeConfig, MlaConfig, MlaCombineConfig, sm80::ForwardConfig, sm80::BackwardConfig,
                 sm80::RoundQueriesConfig, sm80::BiasGradientConfig, SummariseConfig, ClassifyConfig,
                 FinishCapturedConfig>;

KernelSource source_of(const KernelConfig& config);

}  // namespace onchip::cuda
