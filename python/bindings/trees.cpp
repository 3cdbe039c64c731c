#include "trees.h"

#include <utility>

#include "base/error.h"
#include "base/job.h"
#include "gil.h"

namespace shardwise::python {
namespace {

constexpr int kMaxDepth = 128;

// It lives as long as the process.
nb::handle leaf_structure() {
  static PyObject* const leaf = PyUnicode_InternFromString("leaf");
  return leaf;
}

bool is_tensor(nb::handle node) {
  static PyObject* const type = nb::type<Tensor>().ptr();
  return node.type().ptr() == type;
}

nb::object new_tuple(Py_ssize_t size) {
  nb::object tuple = nb::steal(PyTuple_New(size));
  if (!tuple.is_valid()) throw nb::python_error();
  return tuple;
}

// Follows a tree. `Leaves` has `tensor(node)`, and `other(node, depth)`, which gives a structure or
// an empty object to stop the walk.
template <class Leaves>
class Flattener {
 public:
  explicit Flattener(Leaves& leaves) : leaves_(leaves) {}

  nb::object node(nb::handle node, int depth) {
    if (is_tensor(node)) {
      leaves_.tensor(node);
      return nb::borrow(leaf_structure());
    }
    if (node.is_none()) return nb::none();
    if (PyTuple_CheckExact(node.ptr()) || PyList_CheckExact(node.ptr())) {
      return container(node.type(), nb::none(), nb::tuple(node), depth);
    }
    if (!PyDict_CheckExact(node.ptr())) return leaves_.other(node, depth);
    const nb::tuple keys(node);
    for (const nb::handle key : keys) {
      if (!PyUnicode_CheckExact(key.ptr()) && !PyLong_CheckExact(key.ptr())) {
        return leaves_.other(node, depth);
      }
    }
    return container(node.type(), keys, nb::tuple(nb::borrow<nb::dict>(node).values()), depth);
  }

  nb::object container(nb::handle kind, nb::handle keys, const nb::tuple& children, int depth) {
    if (depth == kMaxDepth) {
      fail<ShapeError>("a tree is nested more than {} deep, or contains itself. Make it flatter.",
                       kMaxDepth);
    }
    const auto count = static_cast<Py_ssize_t>(children.size());
    const nb::object structures = new_tuple(count);
    for (Py_ssize_t i = 0; i < count; ++i) {
      nb::object structure = node(PyTuple_GET_ITEM(children.ptr(), i), depth + 1);
      if (!structure.is_valid()) return structure;
      PyTuple_SET_ITEM(structures.ptr(), i, structure.release().ptr());
    }
    return nb::make_tuple(kind, keys, structures);
  }

 private:
  Leaves& leaves_;
};

struct OnlyTensors {
  void tensor(nb::handle node) const { found.push_back(nb::cast<const Tensor&>(node)); }
  static nb::object other(nb::handle /*node*/, int /*depth*/) { return {}; }

  std::vector<Tensor>& found;
};

struct AnyLeaves {
  void tensor(nb::handle node) { found.append(node); }

  nb::object other(nb::handle node, int depth) {
    const nb::object parts = take_apart(node, is_leaf);
    if (parts.is_none()) {
      found.append(node);
      return nb::borrow(leaf_structure());
    }
    const nb::object children = parts[2];
    return Flattener(*this).container(parts[0], parts[1], nb::tuple(children), depth);
  }

  nb::handle take_apart;
  nb::handle is_leaf;
  nb::list found;
};

template <class Next>
nb::object unflatten(nb::handle structure, const Next& next) {
  if (structure.is(leaf_structure())) return next();
  if (structure.is_none()) return nb::none();
  const nb::object kind = structure[0];
  const nb::object keys = structure[1];
  nb::list children;
  for (const nb::handle child : structure[2]) children.append(unflatten(child, next));
  if (keys.is_none()) return kind(children);
  nb::list items;
  for (const nb::handle key : keys) items.append(nb::make_tuple(key, children[items.size()]));
  return kind(items);
}

}  // namespace

std::optional<nb::object> flatten_tensors(nb::handle tree, std::vector<Tensor>& tensors) {
  OnlyTensors leaves{tensors};
  nb::object structure = Flattener(leaves).node(tree, 0);
  return structure.is_valid() ? std::optional(std::move(structure)) : std::nullopt;
}

nb::object unflatten_tensors(nb::handle structure, std::vector<Tensor> tensors) {
  size_t next = 0;
  return unflatten(structure, [&] { return nb::cast(std::move(tensors.at(next++))); });
}

nb::handle tensor_role() {
  static PyObject* const role = PyUnicode_InternFromString("tensor");
  return role;
}

void bind_trees(nb::module_& module) {
  module.attr("MAX_TREE_DEPTH") = kMaxDepth;
  module.attr("LEAF") = leaf_structure();
  module.attr("TENSOR_ROLE") = tensor_role();
  module.def(
      "flatten",
      [](nb::handle tree, nb::handle take_apart, nb::handle is_leaf) {
        AnyLeaves leaves{take_apart, is_leaf};
        const nb::object structure = Flattener(leaves).node(tree, 0);
        return nb::make_tuple(leaves.found, structure);
      },
      nb::arg("tree").none(), nb::arg("take_apart"), nb::arg("is_leaf").none(),
      nb::sig("def flatten(tree: object, take_apart: object, is_leaf: object) -> "
              "tuple[list[typing.Any], typing.Any]"));
  module.def(
      "unflatten",
      [](nb::handle structure, nb::handle leaves) -> nb::any {
        const nb::object rest = nb::iter(leaves);
        return nb::borrow<nb::any>(unflatten(structure, [&] { return rest.attr("__next__")(); }));
      },
      nb::arg("structure").none(), nb::arg("leaves"));
  module.def(
      "sync_tensors",
      [](nb::handle tree, bool wait) {
        std::vector<Tensor> tensors;
        const bool is_alone = launcher() == Launcher::Unsupported || !is_in_job();
        if (!is_alone || !flatten_tensors(tree, tensors)) return false;
        const WithoutGil unlocked;
        shardwise::sync(tensors, wait);
        return true;
      },
      nb::arg("tree"), nb::arg("wait"),
      "Syncs a plain tree of tensors outside a job. Returns False for anything else.");
}

}  // namespace shardwise::python
