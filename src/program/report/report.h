#pragma once

#include <string>

#include "program/cost.h"
#include "program/memory_use.h"
#include "program/traffic.h"

// The three ways in which a Plan is written out.
namespace shardwise::report {

struct Facts {
  const Program& program;
  PortNames names;  // complete
  const Rates& rates;
  double flops = 0;
  const Traffic& traffic;
  const Timeline& timeline;
  MemoryUse memory;
};

std::string to_text(const Facts& facts);
std::string to_json(const Facts& facts);
std::string to_html(const Facts& facts, const PlanNotes& notes);

// The table of to_text that has the largest tensors at the peak.
std::string largest_tensors(const MemoryUse& memory);

}  // namespace shardwise::report
