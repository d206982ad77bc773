// The choice of instruction set.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace forerun {

// The tables that this processor can run, fastest first. The first is used unless tests say not.
std::vector<const Kernels*> supported_kernels();
const Kernels& kernels();
void use_kernels(const std::string& name);

Prefetch best_prefetch();

}  // namespace forerun
