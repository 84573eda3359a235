// One step of a program that has no states, on the caller's own tensors; see runtime/stepping.py.
#pragma once

#include <utility>

#include "stack.h"

namespace rnncells {
namespace {

class Step {
 public:
  // A tensor's layout is one of these, or the number n of arrays that it holds as (n, B, width).
  static constexpr Index kBatchFirst = -1, kMatrix = 0;  // (B, 1, width) and (B, width)

  Arguments arguments;
  Object results;

  // `route` is (program, the layouts of `given`, those of the results). Any given but the first may be None, for zeros.
  bool read(PyObject* route, PyObject* given, PyObject* weights) {
    const Program& program = program_in(PyTuple_GetItem(route, 0));
    PyObject *given_layouts = PyTuple_GetItem(route, 1), *result_layouts = PyTuple_GetItem(route, 2);
    const Index count = PyTuple_Size(given_layouts), weight_count = program.params.size();
    if (PyTuple_Size(given) != count || PyList_Size(weights) != weight_count) return false;
    arrays_.reserve(program.arrays.size());
    for (Index i = 0; i < count; ++i)
      if (!read_given(PyTuple_GetItem(given, i), layout_at(given_layouts, i))) return false;
    const Type type = arrays_[0].type;
    const Index batch = arrays_[0].shape[1];
    if ((type != kFloat && type != kDouble) || batch < 1) return false;
    walk_.call.steps = walk_.call.directions = 1, walk_.call.batch = walk_.call.tokens = batch;
    Params& params = params_.emplace(weight_count);
    if (!params.read(weight_count, 1, [&](Index i) { return PyList_GetItem(weights, i); }) || params.has_int8) return false;

    results = own(PyTuple_New(PyTuple_Size(result_layouts)));
    for (Index i = 0; i < PyTuple_Size(result_layouts); ++i) {
      const Index layout = layout_at(result_layouts, i), width = program.arrays.at(arrays_.size()).width;
      View y{nullptr, type, 3, {std::max<Index>(layout, 1), batch, width}, {}};
      if (layout == kBatchFirst) std::swap(y.shape[0], y.shape[1]);
      PyTuple_SetItem(results.get(), i, allocate(y, layout == kMatrix ? 0 : kNone).release());
      add_arrays(y, layout);
    }
    return arrays_.size() == program.arrays.size() && arguments.read(program, walk_, arrays_.data(), params.views.data(), 0);
  }

  // A key that is equal for as long as the weights are the same tensors, with the same memory and place in
  // autograd's graph: each one's grad_fn, and bytes. Those hold addresses, so keep the weights with the key.
  Object fingerprint(PyObject* weights) const {
    const Index count = params_->views.size();
    Object key = own(PyTuple_New(count + 1));
    std::vector<Index> words;
    words.reserve(7 * count);
    auto add = [&](const void* address) { words.push_back(reinterpret_cast<std::intptr_t>(address)); };
    for (Index i = 0; i < count; ++i) {
      PyObject* weight = PyList_GetItem(weights, i);
      const View& x = params_->views[i];
      add(*reinterpret_cast<void**>(reinterpret_cast<char*>(weight) + host.tensor_offset));  // swap_tensors changes it
      add(weight), add(x.data), add(own(PyObject_GetAttr(weight, host.requires_grad)).get());
      words.insert(words.end(), {x.shape[0], x.columns(), x.strides[0]});
      PyTuple_SetItem(key.get(), i, own(PyObject_GetAttr(weight, host.grad_fn)).release());
    }
    const char* bytes = reinterpret_cast<const char*>(words.data());
    PyTuple_SetItem(key.get(), count, own(PyBytes_FromStringAndSize(bytes, words.size() * sizeof(Index))).release());
    return key;
  }

 private:
  static Index layout_at(PyObject* layouts, Index i) { return PyLong_AsLongLong(PyTuple_GetItem(layouts, i)); }

  bool read_given(PyObject* tensor, Index layout) {
    const Index count = std::max<Index>(layout, 1);
    if (tensor == Py_None) return arrays_.resize(arrays_.size() + count), true;
    View x;
    if (!x.read_rows(tensor) || !x.insert(layout == kMatrix ? 0 : kNone)) return false;
    if (x.axes != 3 || x.shape[layout == kBatchFirst] != count) return false;
    return add_arrays(x, layout), true;
  }

  // Each array is a sequence of one step: (1, B, width).
  void add_arrays(View x, Index layout) {
    if (layout == kBatchFirst) std::swap(x.shape[0], x.shape[1]), std::swap(x.strides[0], x.strides[1]);
    const Index count = std::exchange(x.shape[0], 1), stride = x.strides[0];
    for (Index i = 0; i < count; ++i, x.data += stride * x.item_bytes()) {
      arrays_.push_back(x);
      arrays_.back().strides[0] = x.shape[1] * x.strides[1];
    }
  }

  Walk walk_;
  std::optional<Params> params_;
  std::vector<View> arrays_;
};

}  // namespace
}  // namespace rnncells
