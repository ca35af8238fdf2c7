// The forward kernel in 16 bits.
#pragma once

#include "sm90/forward/consumer.cuh"
#include "sm90/forward/kernel.cuh"
