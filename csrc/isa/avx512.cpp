#include "isa/avx512.h"

#include "ops/table.h"
constinit const forerun::Kernels forerun::kAvx512 = forerun::table("avx512");
