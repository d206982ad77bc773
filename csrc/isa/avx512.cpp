#include "isa/avx512.h"

#include "kernels/table.h"
constinit const forerun::Kernels forerun::kAvx512 = forerun::table("avx512");
