#pragma once

#include <vector>

#include "kernels.h"

namespace paddock {

// What this processor can run, fastest first.
std::vector<const Kernels*> supported_kernels();

}  // namespace paddock
