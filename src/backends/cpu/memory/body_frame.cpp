#include "backends/cpu/memory/body_frame.h"

#include "base/saturating.h"
#include "ir/while_loop.h"

namespace shardwise::cpu {

BodyFrame::BodyFrame(const BodyFrame& outer, const Instruction& repeat, int64_t constants)
    : program_(*repeat.body),
      outer_(&outer),
      repeat_(&repeat),
      constants_(constants),
      runs_(saturating_multiply(outer.runs_,
                                ir::fixed_trips(outer.program_.graph.node(repeat.nodes[0])))) {}

bool BodyFrame::is_uncounted() const {
  if (outer_ == nullptr) return false;
  return ir::is_conditional(outer_->program_.graph.node(repeat_->nodes[0])) ||
         outer_->is_uncounted();
}

LocalView BodyFrame::locate(ir::ValueId value, int position) const {
  using enum Storage::Kind;
  LocalView view = shardwise::locate(program_, value, position);
  if (outer_ == nullptr || view.block == None) return view;
  if (view.block == Input || view.block == Output) {
    const ir::Values& ports = view.block == Input ? repeat_->operands : repeat_->results;
    const LocalView port = outer_->locate(ports[view.index], position);
    view.block = port.block;
    view.index = port.index;
    view.offset += port.offset;
  } else {
    view.offset += view.block == Constant ? constants_ : arena_offset(position);
  }
  return view;
}

BodyFrame::Scratch BodyFrame::scratch_of(const Instruction& instruction, int position) const {
  if (instruction.body_arena >= std::ssize(program_.temporaries)) return {};
  const Temporary& temporary = program_.temporaries[instruction.body_arena];
  if (temporary.scratch_bytes == 0 || &program_.instructions[temporary.begin] != &instruction) {
    return {};
  }
  const DeviceClass& devices = program_.classes[program_.class_of[position]];
  return {arena_offset(position) + devices.offsets[instruction.body_arena],
          temporary.scratch_bytes};
}

ir::NodeId BodyFrame::launched_node(ir::NodeId node) const {
  return outer_ == nullptr ? node : outer_->launched_node(repeat_->nodes.back());
}

int64_t BodyFrame::arena_offset(int position) const {
  if (outer_ == nullptr) return 0;
  const Program& outer = outer_->program_;
  return outer_->arena_offset(position) +
         outer.classes[outer.class_of[position]].offsets[repeat_->body_arena];
}

}  // namespace shardwise::cpu
