#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>

#include <optional>

#include "shardwise/tensor.h"

// What the files of the `_core` module share.
namespace shardwise::python {

namespace nb = nanobind;

void bind_meshes(nb::module_& module);
void bind_model_layouts(nb::module_& module);
nb::class_<Tensor> bind_tensor(nb::module_& module);
void bind_arrays(nb::module_& module);
void bind_annotations(nb::module_& module);
void bind_jit(nb::module_& module);
void bind_transforms(nb::module_& module);
void bind_loops(nb::module_& module);
void bind_vmap_and_vjp(nb::module_& module);
void bind_ops(nb::module_& module, nb::class_<Tensor>& tensor);
void bind_manual(nb::module_& module);
void bind_files(nb::module_& module);
void bind_plan(nb::module_& module);
void bind_processes(nb::module_& module);
void bind_solver(nb::module_& module);
void bind_pjrt(nb::module_& module);
void bind_stablehlo(nb::module_& module);
void bind_torch(nb::module_& module);
void bind_torch_replay(nb::module_& module);
void bind_sources(nb::module_& module);

// Keeps the calling line under this number of an autograd node, unless it is 0 or has a line.
void note_line(uint64_t number);

inline bool is_list_or_tuple(nb::handle object) {
  return PyList_Check(object.ptr()) || PyTuple_Check(object.ptr());
}

// Returns a Tensor as it is, and converts anything else as asarray does: a NumPy array or scalar,
// nested lists, a DLPack or buffer object, or a Python number. DTypeError if it holds no numbers.
Tensor to_tensor(nb::handle object);

// Converts a Python bool, int or float, but not a NumPy scalar, which has a dtype of its own.
// ShapeError for an int that does not fit in 64 bits.
std::optional<Scalar> to_scalar(nb::handle object);

// Converts what numpy.dtype accepts, except None. DTypeError for a dtype that tensors cannot have.
DType to_dtype(nb::handle object);

// The numpy.dtype, which lives as long as the process.
nb::handle numpy_dtype(DType dtype);

}  // namespace shardwise::python

namespace nanobind::detail {

// These accept any object and convert it only when the call is made, where they may throw, so that
// a wrong dtype is a DTypeError. They therefore cannot choose between overloads, or be elements of
// a container: call to_dtype for that.
template <>
struct type_caster<shardwise::DType> {
  using Value = shardwise::DType;
  static constexpr auto Name = io_name("numpy.typing.DTypeLike", "numpy.dtype[typing.Any]");
  template <class T>
  using Cast = Value;
  template <class T>
  static constexpr bool can_cast() {
    return true;
  }

  bool from_python(handle source, uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    object = source;
    return true;
  }
  explicit operator Value() const { return shardwise::python::to_dtype(object); }

  // NOLINTNEXTLINE(bugprone-exception-escape): the package has imported what numpy_dtype does
  static handle from_cpp(Value dtype, rv_policy /*policy*/, cleanup_list* /*cleanup*/) noexcept {
    return shardwise::python::numpy_dtype(dtype).inc_ref();
  }

  handle object;
};

template <>
struct type_caster<std::optional<shardwise::DType>> : type_caster<shardwise::DType> {
  using Value = std::optional<shardwise::DType>;
  static constexpr auto Name = optional_name(type_caster<shardwise::DType>::Name);
  template <class T>
  using Cast = Value;

  explicit operator Value() const {
    return object.is_none() ? Value() : shardwise::python::to_dtype(object);
  }

  // NOLINTNEXTLINE(bugprone-exception-escape): the package has imported what numpy_dtype does
  static handle from_cpp(Value dtype, rv_policy /*policy*/, cleanup_list* /*cleanup*/) noexcept {
    return dtype ? shardwise::python::numpy_dtype(*dtype).inc_ref() : none().release();
  }
};

}  // namespace nanobind::detail
