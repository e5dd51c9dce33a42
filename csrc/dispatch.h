#pragma once

#include <optional>
#include <vector>

#include "kernels.h"

namespace paddock {

// What this processor can run, fastest first.
std::vector<const Kernels*> supported_kernels();

// `tiles`, with whichever attention is faster here. Nothing, if their results are not `vectors`'s.
std::optional<Kernels> after_trial(Kernels tiles, const Kernels& vectors);

}  // namespace paddock
