#include <array>

#include "base/dtype.h"
#include "base/error.h"
#include "bindings.h"
#include "host_array.h"

namespace shardwise::python {
namespace {

constexpr size_t kDTypeCount = static_cast<size_t>(DType::Float64) + 1;

}  // namespace

// Caches here are filled under the GIL rather than by a static's guard: an import may release the
// GIL, and a second thread would then wait for the guard while holding it.
nb::handle numpy() {
  static nb::handle module;
  if (!module.is_valid()) module = nb::module_::import_("numpy").release();
  return module;
}

nb::handle numpy_dtype(DType dtype) {
  static std::array<nb::handle, kDTypeCount> dtypes;
  nb::handle& cached = dtypes.at(static_cast<size_t>(dtype));
  if (!cached.is_valid()) {
    if (dtype == DType::BFloat16) nb::module_::import_("ml_dtypes");  // registers the name
    cached = numpy().attr("dtype")(std::string(name_of(dtype)).c_str()).release();
  }
  return cached;
}

DType to_dtype(nb::handle object) {
  for (size_t i = 0; i < kDTypeCount; ++i) {
    if (object.is(numpy_dtype(static_cast<DType>(i)))) return static_cast<DType>(i);
  }
  std::string name = nb::repr(object).c_str();
  try {
    if (!object.is_none()) name = nb::str(numpy().attr("dtype")(object).attr("name")).c_str();
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
  }
  if (const std::optional<DType> dtype = dtype_named(name)) return *dtype;
  fail<DTypeError>(
      "a tensor cannot have the dtype {}. Use bool, an int or uint of 8 to 64 bits, float16, "
      "bfloat16, float32 or float64.",
      name);
}

std::optional<Scalar> to_scalar(nb::handle object) {
  PyObject* raw = object.ptr();
  if (PyBool_Check(raw)) return Scalar(raw == Py_True);
  if (PyFloat_Check(raw)) {
    // numpy.float64 derives from float.
    if (!PyFloat_CheckExact(raw) && nb::isinstance(object, numpy().attr("generic"))) return {};
    return Scalar(PyFloat_AsDouble(raw));
  }
  if (!PyLong_Check(raw)) return std::nullopt;
  int overflow = 0;
  const int64_t value = PyLong_AsLongLongAndOverflow(raw, &overflow);
  if (overflow == 0) return Scalar(value);
  const uint64_t wide = PyLong_AsUnsignedLongLong(raw);
  if (PyErr_Occurred() == nullptr) return Scalar(wide);
  PyErr_Clear();
  fail<ShapeError>("an int of {} bits fits no dtype. Convert it with float().",
                   nb::cast<int64_t>(object.attr("bit_length")()));
}

}  // namespace shardwise::python
