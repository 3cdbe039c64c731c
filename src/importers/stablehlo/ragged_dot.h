#pragma once

#include <optional>

#include "importers/stablehlo/translator.h"

// JAX's ragged_dot, as a mixture of experts in which each row chooses its group. JAX writes it in
// three ways: as chlo.ragged_dot, as a composite of that name, and for a CPU as a dot_general of
// masked copies of the rows, one copy for each group.
namespace shardwise::stablehlo {

Tensors ragged_dot(const OpContext& ctx);

// These two give nothing if the op is no ragged dot of floats.
std::optional<Tensor> composite_as_ragged_dot(const OpContext& ctx);
std::optional<Tensor> dot_general_as_ragged_dot(const OpContext& ctx);

}  // namespace shardwise::stablehlo
