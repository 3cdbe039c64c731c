#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "base/shape.h"
#include "importers/stablehlo/cursor.h"
#include "shardwise/error.h"

// A module in MLIR's generic form, in which all ops have one grammar:
//
//   %sum = "stablehlo.add"(%a, %b) {attributes} : (tensor<2xf32>, tensor<2xf32>) -> tensor<2xf32>
namespace shardwise::stablehlo {

// The number of a tensor within its function. A tuple is the slots of its tensors; a token is none.
using Slot = int;
using Slots = std::vector<Slot>;

// Values stay text until the rule of an op asks for them.
using Dictionary = std::map<std::string_view, std::string_view>;

struct Operation;

// A region of an op, which has just this one block.
struct Block {
  Slots arguments;
  std::vector<TensorType> types;        // of the arguments
  std::vector<std::string_view> names;  // of the arguments, still escaped; empty if unknown
  std::vector<Operation> operations;
  Slots results;   // what its terminator returns
  Slot first = 0;  // slots below this belong to the blocks around it
  Slot end = 0;
};

struct Operation {
  std::string_view name;
  Slots operands;
  Slots results;
  std::vector<TensorType> types;  // of the results
  Dictionary attributes;          // properties too
  std::vector<Block> regions;
  std::string_view foreign_type;  // of a result or a region's argument, if a tensor cannot have it
  std::string_view location;      // what `loc(...)` holds
};

struct Module {
  std::unique_ptr<Text> text;
  Dictionary attributes;
  std::map<std::string_view, Operation> symbols;  // functions and meshes
  Dictionary resources;                           // what `dense_resource` names
  std::map<std::string_view, Position> locations;
  bool is_converted = false;  // from another form, so the user has never seen this text

  Cursor read(std::string_view part) const { return {*text, part}; }

  // Where the user would look for the op. If that is not known, it is `outer`.
  Position position_of(const Operation& op, const Position& outer = {}) const;
};

// Thrown for an op in its own, pretty syntax.
class PrettyFormError : public FormatError {
 public:
  using FormatError::FormatError;
};

Module parse(std::unique_ptr<Text> text);

// The entries up to the token `close`. One without a value gets empty text.
Dictionary parse_entries(Cursor& cursor, std::string_view close);

// `tensor<2x3xf32>`; nothing for another type, or if no tensor can have it.
std::optional<TensorType> parse_tensor_type(Cursor cursor);

}  // namespace shardwise::stablehlo
