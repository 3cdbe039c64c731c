#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/shape.h"
#include "shardwise/tensor.h"

namespace shardwise::stablehlo {

// The entry function of a StableHLO module, as a function of tensors. Copies share their state, and
// may be called from any thread.
class Imported {
 public:
  // Gives the generic text of a module's pretty text or bytecode.
  using Converter = std::function<std::string(std::string_view)>;

  struct Parameter {
    TensorType type;
    bool is_donated = false;
    std::string name;  // in the function that was exported, if the module has kept it
  };

  // Translates the module at once, so that any fault in it is a FormatError here. Messages call
  // it `name`, which may be empty. Unless it is `differentiable`, grad refuses it.
  Imported(std::string module, const std::string& name, bool differentiable,
           const Converter& convert = nullptr);

  std::vector<Tensor> operator()(const std::vector<Tensor>& arguments) const;

  const std::vector<Parameter>& parameters() const;

  // The mesh of the module's shardings, if it has any, when the arguments are on `given`.
  std::optional<Mesh> mesh_for(const Mesh& given) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

// The ops that have a translation, in order.
std::vector<std::string> supported_ops();

}  // namespace shardwise::stablehlo
