#pragma once

#include <optional>

#include "bindings.h"

// The walks of `shardwise._trees` over the containers that every call meets: tuples, lists, and
// dicts whose keys are strings or ints. Python has the rules for all other nodes.
namespace shardwise::python {

// The structure of a tree that has only such containers, tensors and None, and its tensors. There
// is none for any other tree.
std::optional<nb::object> flatten_tensors(nb::handle tree, std::vector<Tensor>& tensors);

// The tree of that structure, with these tensors for its leaves.
nb::object unflatten_tensors(nb::handle structure, std::vector<Tensor> tensors);

// The role of a leaf that is a tensor, in a call of a jitted function.
nb::handle tensor_role();

void bind_trees(nb::module_& module);

}  // namespace shardwise::python
