// Reads a call's tensors in the shapes that the caller has, and makes its results in theirs.
//
// Python would need a view or an allocation for each, which takes longer than a short loop runs.
// runtime/prepared.py describes the places that say where each of a program's tensors comes from.
#pragma once

#include <cstring>

#include "arguments.h"

namespace rnncells {
namespace {

class Prepared {
 public:
  std::vector<View> arrays, params;
  Object made = own(PyList_New(0));

  // False if the tensors do not fit. They need adjacent columns, unless `is_strided`.
  bool read(PyObject* array_places, PyObject* param_places, PyObject* given, const Walk& walk, bool is_strided) {
    given_ = given, walk_ = &walk, is_strided_ = is_strided;
    arrays.resize(PyTuple_Size(array_places)), params.resize(PyTuple_Size(param_places));
    for (std::size_t i = 0; i < arrays.size(); ++i)
      if (!read_array(PyTuple_GetItem(array_places, i), arrays[i])) return false;
    for (std::size_t i = 0; i < params.size(); ++i)
      if (!read_param(number_at(param_places, i), params[i])) return false;
    return true;
  }

 private:
  // A place's source is one of the given tensors or kNew. Its layout is one of these, or n for (n, B, ...).
  static constexpr Index kNew = -1, kAsItIs = -2, kSequence = -1, kState = 0, kMostAxes = 16;
  static constexpr Index kMostClearedHere = 1 << 16;  // bytes; torch clears more with several threads

  struct Shape {
    Index sizes[kMostAxes];
    int axes = 0, leading = 0;  // the axes after the leading ones are the columns
  };

  static Index number_at(PyObject* tuple, Index i) { return PyLong_AsLongLong(PyTuple_GetItem(tuple, i)); }

  PyObject* given_at(Index i) const {
    if (PyObject* found = PyList_GetItem(given_, i)) return found;
    throw Raised();
  }

  bool read_array(PyObject* place, View& x) {
    const Index source = number_at(place, 0), layout = number_at(place, 1);
    PyObject *object = source == kNew ? nullptr : given_at(source), *features = PyTuple_GetItem(place, 2);
    if (object == Py_None) return true;
    if (layout == kAsItIs) return x.read(object) && x.type == type_;
    Shape shape;
    const Index steps = walk_->call.steps, batch = walk_->call.batch;
    const bool time_is_last = layout == kSequence && walk_->batch_first;
    if (layout != kState) shape.sizes[shape.axes++] = layout != kSequence ? layout : time_is_last ? batch : steps;
    shape.sizes[shape.axes++] = time_is_last ? steps : batch;
    shape.leading = shape.axes;
    if (shape.axes + PyTuple_Size(features) > kMostAxes) return false;
    for (Index i = 0; i < PyTuple_Size(features); ++i) shape.sizes[shape.axes++] = number_at(features, i);
    if (object) return read_merged(object, shape, x) && x.is_stored(object) && is_readable(object, x);
    return type_ != kNone && read_merged(make(shape), shape, x);
  }

  // A negative source stands for new zeros like the tensor at its complement.
  bool read_param(Index source, View& x) {
    PyObject* object = given_at(source < 0 ? ~source : source);
    if (!x.read(object) || x.type != type_) return false;
    if (source >= 0) return is_readable(object, x);
    Shape shape;
    Index bytes = x.item_bytes();
    for (; shape.axes < x.axes; ++shape.axes) bytes *= shape.sizes[shape.axes] = x.shape[shape.axes];
    if (!x.read_new(object = make(shape))) throw std::bad_alloc();
    if (bytes > kMostClearedHere) own(PyObject_CallMethod(object, "zero_", nullptr));
    else if (bytes) std::memset(x.data, 0, bytes);
    return true;
  }

  // Views a tensor of exactly this shape as (steps or 1, rows, columns). The first one sets the type.
  bool read_merged(PyObject* object, const Shape& shape, View& x) {
    DLTensor tensor;
    if (!View::exported(object, tensor) || tensor.ndim != shape.axes) return false;
    if (!std::equal(shape.sizes, shape.sizes + shape.axes, tensor.shape)) return false;
    x = {tensor.data ? tensor.data + tensor.byte_offset : nullptr, tensor.code * 256 + tensor.bits, 3, {1, 1, 1}, {0, 0, 1}};
    for (int i = 0, to = 2 - shape.leading; i < shape.leading; ++i, ++to) x.shape[to] = tensor.shape[i], x.strides[to] = tensor.strides[i];
    for (int i = shape.axes - 1; i >= shape.leading; x.shape[2] *= tensor.shape[i--]) {
      if (tensor.shape[i] == 1) continue;
      if (x.shape[2] == 1) x.strides[2] = tensor.strides[i];
      if (tensor.strides[i] != x.strides[2] * x.shape[2]) return false;
    }
    if (type_ == kNone) type_ = x.type;
    return x.type == type_ && (type_ == kFloat || type_ == kDouble);
  }

  bool is_readable(PyObject* object, const View& x) const {
    return (is_strided_ || x.has_adjacent_columns()) && !x.is_negated(object);
  }

  PyObject* make(const Shape& shape) {
    Index strides[kMostAxes], count = 1;
    for (int i = shape.axes - 1; i >= 0; --i)
      if (__builtin_mul_overflow(strides[i] = count, shape.sizes[i], &count)) throw std::bad_alloc();
    const Object sizes = tuple_of(shape.sizes, shape.axes, kNone), steps = tuple_of(strides, shape.axes, kNone);
    PyObject* dtype = type_ == kFloat ? host.float32 : host.float64;
    const Object tensor = own(PyObject_CallFunctionObjArgs(host.empty, sizes.get(), steps.get(), dtype, nullptr));
    if (PyList_Append(made.get(), tensor.get()) != 0) throw Raised();
    return PyList_GetItem(made.get(), PyList_Size(made.get()) - 1);
  }

  PyObject* given_ = nullptr;
  const Walk* walk_ = nullptr;
  bool is_strided_ = false;
  Type type_ = kNone;
};

}  // namespace
}  // namespace rnncells
