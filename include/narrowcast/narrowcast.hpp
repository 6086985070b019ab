// The whole public API. It needs no GPU or torch header.
#pragma once

#include "narrowcast/context.hpp"
#include "narrowcast/experts.hpp"
#include "narrowcast/linear.hpp"
#include "narrowcast/operations.hpp"
#include "narrowcast/prepack.hpp"
#include "narrowcast/quantized.hpp"
#include "narrowcast/scheme.hpp"
#include "narrowcast/status.hpp"
#include "narrowcast/tensor.hpp"
#include "narrowcast/tuning.hpp"
