#include "tensor/transform_scope.h"

namespace shardwise::lazy {
namespace {

int& depth_of(TransformScope::Kind kind) {
  thread_local int jit_depth = 0;
  thread_local int grad_depth = 0;
  return kind == TransformScope::Kind::Jit ? jit_depth : grad_depth;
}

}  // namespace

TransformScope::TransformScope(Kind kind) : kind_(kind) { ++depth_of(kind_); }

TransformScope::~TransformScope() {
  --depth_of(kind_);
  Values taped;
  std::vector<NodePtr> spent;  // freed after the lock
  const auto lock = lock_graph();
  region_->is_open = false;
  taped.swap(region_->taped);
  for (const ValuePtr& value : taped) spent.push_back(std::move(value->contents.producer));
}

bool TransformScope::is_active() { return is_active(Kind::Jit) || is_active(Kind::Grad); }

bool TransformScope::is_active(Kind kind) { return depth_of(kind) > 0; }

}  // namespace shardwise::lazy
