// The part of HIP C++ that CubeCL generates, where it differs from CUDA's.
#pragma once
#include "../cuda_runtime.h"

#undef warpSize
#undef LANE
#define warpSize emulator_lanes
#define LANE ((threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % warpSize)
#define __shfl_xor(value, bits) emulator_from_lane(value, (LANE ^ (bits)) % warpSize, __LINE__)
