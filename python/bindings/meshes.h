#pragma once

#include "bindings.h"

namespace shardwise::python {

// A tuple or list of entries. ShardingError, starting with `op`, for anything else.
Spec to_spec(const char* op, nb::handle spec);

template <class Container>
nb::tuple to_tuple(const Container& items) {
  nb::list list;
  for (const auto& item : items) list.append(item);
  return nb::tuple(list);
}

using IntTuple = nb::typed<nb::tuple, int64_t, nb::ellipsis>;

}  // namespace shardwise::python
