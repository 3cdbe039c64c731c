#pragma once

#include "bindings.h"

// The walks of `shardwise._trees` over the containers that every call meets: tuples, lists, and
// dicts whose keys are strings or ints. Python has the rules for all other nodes.
namespace shardwise::python {

// Appends the tensors of a plain tree, which has only such containers, tensors and None. Returns
// false for any other tree.
bool gather_tensors(nb::handle tree, std::vector<Tensor>& tensors);

// Whether flattening a plain tree would give this structure. It allocates nothing.
bool has_structure(nb::handle tree, nb::handle structure);

// The tree of that structure, with these tensors for its leaves.
nb::object unflatten_tensors(nb::handle structure, std::vector<Tensor> tensors);

void bind_trees(nb::module_& module);

}  // namespace shardwise::python
