#pragma once

// Include this before any Highway header. Each target compiles every kernel once more, so x86 gets
// AVX-512, AVX2 and the baseline alone; the bits below HWY_AVX3 are its extensions. SVE is left out
// because its vectors cannot be kept in arrays.
#define HWY_DISABLED_TARGETS \
  (HWY_SSSE3 | HWY_SSE4 | (HWY_AVX3 - 1) | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128)

#include <hwy/detect_targets.h>
