#include "mesh/stages.h"

namespace shardwise {

bool is_pipeline(const Mesh& mesh) { return stage_count(mesh) > 1; }

int stage_count(const Mesh& mesh) {
  if (mesh.stages().empty()) return 1;
  return static_cast<int>(mesh.shape()[mesh.axis_index(mesh.stages())].size);
}

Mesh stage_of(const Mesh& pipeline, int stage) {
  return pipeline.submesh({{pipeline.stages(), stage, stage + 1}});
}

Mesh plain_mesh(const Mesh& mesh) { return mesh.reshape(mesh.shape()); }

Layout on_mesh(Layout layout, const Mesh& mesh) {
  layout.mesh = mesh;
  return layout;
}

Sharding on_mesh(const Sharding& sharding, const Mesh& mesh) {
  return {mesh, sharding.spec(), sharding.shape()};
}

bool lies_on(const Mesh& actual, const Mesh& wanted) {
  return actual == wanted || actual.all_stages() == wanted;
}

bool can_meet(const Mesh& a, const Mesh& b) {
  return a.all_stages().has_same_devices(b.all_stages());
}

}  // namespace shardwise
