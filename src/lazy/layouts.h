#pragma once

#include <optional>

#include "lazy/value.h"

// What is known of a value's layout before anything is compiled.
namespace shardwise::lazy {

// The layout that an annotation has told `value` to take, if it is not there yet.
std::optional<Sharding> promised_layout(const Value& value, const Contents& contents);

// Whether `sharding` leaves no dimension to the compiler.
bool is_exact(const Sharding& sharding);

// The layout of the memory. If it is only provisionally on its stage, that is left open.
Sharding settled_layout(const Resident& resident);

// The layout that `value` will keep, if that is known. A value on no mesh may yet move to the mesh
// of the tensors that it is combined with.
std::optional<Sharding> final_layout(const ValuePtr& value);

// Whether a tensor in the layout `actual` is as `wanted` asks.
bool satisfies(const Sharding& actual, const Sharding& wanted);

}  // namespace shardwise::lazy
