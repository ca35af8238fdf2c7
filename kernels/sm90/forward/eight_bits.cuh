// The forward kernel in 8 bits.
#pragma once

#include "sm90/forward/eight_bit_consumer.cuh"
#include "sm90/forward/kernel.cuh"
