#include "trees.h"

#include <algorithm>
#include <span>
#include <utility>

#include "base/error.h"
#include "base/job.h"
#include "execution/evaluate.h"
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

bool is_sequence(nb::handle node) {
  return PyTuple_CheckExact(node.ptr()) || PyList_CheckExact(node.ptr());
}

// The items of a tuple or a list. They are valid until Python code runs.
std::span<PyObject*> items_of(nb::handle sequence) {
  return {PySequence_Fast_ITEMS(sequence.ptr()),
          static_cast<size_t>(PySequence_Fast_GET_SIZE(sequence.ptr()))};
}

// Whether `holds(key, child)` does for all items of a dict. It must run no Python code.
bool all_items(nb::handle dict, const auto& holds) {
  PyObject* key = nullptr;
  PyObject* child = nullptr;
  for (Py_ssize_t position = 0; PyDict_Next(dict.ptr(), &position, &key, &child) != 0;) {
    if (!holds(key, child)) return false;
  }
  return true;
}

bool is_plain_dict(nb::handle node) {
  return PyDict_CheckExact(node.ptr()) && all_items(node, [](PyObject* key, PyObject* /*child*/) {
           return PyUnicode_CheckExact(key) || PyLong_CheckExact(key);
         });
}

bool gather(nb::handle node, std::vector<Tensor>& tensors, int depth) {
  if (is_tensor(node)) {
    if (!nb::inst_ready(node)) return false;
    tensors.push_back(*nb::inst_ptr<Tensor>(node));
    return true;
  }
  if (node.is_none()) return true;
  if (depth == kMaxDepth) return false;
  const auto visit = [&](PyObject* child) { return gather(child, tensors, depth + 1); };
  if (is_sequence(node)) return std::ranges::all_of(items_of(node), visit);
  return is_plain_dict(node) &&
         all_items(node, [&](PyObject* /*key*/, PyObject* child) { return visit(child); });
}

// Finds the leaves and the structure of any tree.
struct Flattener {
  nb::object node(nb::handle node, int depth) {
    if (node.is_none()) return nb::none();
    if (is_sequence(node)) return container(node.type(), nb::none(), nb::tuple(node), depth);
    if (is_plain_dict(node)) {
      const nb::tuple children(nb::borrow<nb::dict>(node).values());
      return container(node.type(), nb::tuple(node), children, depth);
    }
    const nb::object parts = is_tensor(node) ? nb::object(nb::none()) : take_apart(node, is_leaf);
    if (parts.is_none()) {
      leaves.append(node);
      return nb::borrow(leaf_structure());
    }
    const nb::object children = parts[2];
    return container(parts[0], parts[1], nb::tuple(children), depth);
  }

  nb::object container(nb::handle kind, nb::handle keys, const nb::tuple& children, int depth) {
    if (depth == kMaxDepth) {
      fail<ShapeError>("a tree is nested more than {} deep, or contains itself. Make it flatter.",
                       kMaxDepth);
    }
    nb::list structures;
    for (const nb::handle child : children) structures.append(node(child, depth + 1));
    return nb::make_tuple(kind, keys, nb::tuple(structures));
  }

  nb::handle take_apart;
  nb::handle is_leaf;
  nb::list leaves;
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

bool gather_tensors(nb::handle tree, std::vector<Tensor>& tensors) {
  return gather(tree, tensors, 0);
}

bool has_structure(nb::handle tree, nb::handle structure) {
  if (is_tensor(tree)) return structure.is(leaf_structure());
  if (tree.is_none() || !PyTuple_CheckExact(structure.ptr())) return tree.is(structure);
  const std::span<PyObject*> parts = items_of(structure);
  if (parts[0] != tree.type().ptr()) return false;
  const std::span<PyObject*> children = items_of(parts[2]);
  if (is_sequence(tree)) return std::ranges::equal(items_of(tree), children, has_structure);
  if (!PyTuple_CheckExact(parts[1]) || PyDict_Size(tree.ptr()) != std::ssize(children))
    return false;
  size_t i = 0;
  return all_items(tree, [&](PyObject* key, PyObject* child) {
    return PyObject_RichCompareBool(key, items_of(parts[1])[i], Py_EQ) == 1 &&
           has_structure(child, children[i++]);
  });
}

nb::object unflatten_tensors(nb::handle structure, std::vector<Tensor> tensors) {
  size_t next = 0;
  return unflatten(structure, [&] { return nb::cast(std::move(tensors.at(next++))); });
}

void bind_trees(nb::module_& module) {
  module.attr("MAX_TREE_DEPTH") = kMaxDepth;
  module.attr("LEAF") = leaf_structure();
  module.def(
      "flatten",
      [](nb::handle tree, nb::handle take_apart, nb::handle is_leaf) {
        Flattener flattener{take_apart, is_leaf};
        const nb::object structure = flattener.node(tree, 0);
        return nb::make_tuple(flattener.leaves, structure);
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
        if (!is_alone || !gather_tensors(tree, tensors)) return false;
        if (execution::are_finished(tensors)) return true;
        const WithoutGil unlocked;
        shardwise::sync(tensors, wait);
        return true;
      },
      nb::arg("tree"), nb::arg("wait"),
      "Syncs a plain tree of tensors outside a job. Returns False for anything else.");
}

}  // namespace shardwise::python
