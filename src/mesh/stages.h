#pragma once

#include "mesh/layout.h"
#include "shardwise/sharding.h"

// The stages of a pipeline. A layout on the whole pipeline is one whose stage is not known yet.
namespace shardwise {

// Whether `mesh` has several stages. One stage of it has not.
bool is_pipeline(const Mesh& mesh);

// 1 for a mesh that is no pipeline.
int stage_count(const Mesh& mesh);

// One stage of a pipeline, as users see it.
Mesh stage_of(const Mesh& pipeline, int stage);

// The same axes and devices, with no mention of stages. Programs are compiled for these.
Mesh plain_mesh(const Mesh& mesh);

// The same cuts on a mesh that has the same axes but for that of the stages.
Layout on_mesh(Layout layout, const Mesh& mesh);
Sharding on_mesh(const Sharding& sharding, const Mesh& mesh);

// Whether a tensor on `actual` is where `wanted` asks: on that mesh, or on any of its stages.
bool lies_on(const Mesh& actual, const Mesh& wanted);

// Whether tensors on the two may meet: they have the same devices, or are of the same pipeline.
bool can_meet(const Mesh& a, const Mesh& b);

}  // namespace shardwise
