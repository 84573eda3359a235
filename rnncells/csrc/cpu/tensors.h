// Reads torch's tensors through DLPack, and has torch make new ones.
#pragma once

#define Py_LIMITED_API 0x030A0000
#include <Python.h>

#include <algorithm>
#include <memory>

#include "platform.h"

namespace rnncells {
namespace {

// The parts of the DLPack 1.x ABI that reading a tensor takes.
struct DLTensor {
  char* data;
  std::int32_t device_type, device_id, ndim;
  std::uint8_t code, bits;
  std::uint16_t lanes;
  const Index *shape, *strides;
  std::uint64_t byte_offset;
};
struct DLExchange {
  std::uint32_t major, minor;
  void *previous, *allocate, *export_owned, *import_owned;
  int (*view)(void* object, DLTensor* out);
};
constexpr int kDLCpu = 1;
using Type = int;  // DLPack's code, times 256, plus the bits
constexpr Type kInt8 = 8, kInt64 = 64, kFloat = 2 * 256 + 32, kDouble = 2 * 256 + 64, kBfloat16 = 4 * 256 + 16;
constexpr Type kFloat16 = 2 * 256 + 16, kBool = 6 * 256 + 8;

// What the engine needs from Python. `accept` sets it, and it lives as long as the process.
struct {
  const DLExchange* exchange;
  PyObject *tensor, *parameter, *int8_weight;  // classes; other subclasses may keep their values elsewhere
  PyObject *float32, *float64, *bfloat16, *float16;
  PyObject* empty;        // makes a tensor from (shape, strides, dtype)
  PyObject* empty_saved;  // makes one for saved values from (shape, like)
  PyObject *codes, *scales, *parameters, *requires_grad, *grad_fn;  // names of attributes
  // DLPack omits a storage's size, so ask torch. These take the at::Tensor, `tensor_offset` bytes into an object.
  std::int32_t (*storage_bytes)(void*, Index*), (*storage_offset)(void*, Index*);
  Index tensor_offset;
  std::int32_t (*parallel_for)(Index begin, Index end, Index grain, RangeFunction, void* context);  // torch's
  Index most_threads;  // that its pool will ever grant
} host;

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Object = std::unique_ptr<PyObject, Release>;

struct Raised {};  // Python's error is set

inline Object own(PyObject* object) {
  if (!object) throw Raised();
  return Object(object);
}

inline Object share(PyObject* object) { return own(Py_XNewRef(object)); }

inline bool is_a(PyObject* object, PyObject* type) { return reinterpret_cast<PyObject*>(Py_TYPE(object)) == type; }

// A tensor on the CPU with one to three axes. With no axes it stands for zeros of any shape.
struct View {
  char* data = nullptr;
  Type type = kNone;
  int axes = 0;
  Index shape[3], strides[3];

  bool read(PyObject* object) { return read_new(object) && is_stored(object); }

  // As `read`, without the check of the storage, which a new tensor does not need.
  bool read_new(PyObject* object) {
    DLTensor x;
    if (!exported(object, x) || x.ndim < 1 || x.ndim > 3) return false;
    type = x.code * 256 + x.bits, axes = x.ndim;
    for (int i = 0; i < axes; ++i) shape[i] = x.shape[i], strides[i] = x.strides[i];
    data = x.data ? x.data + x.byte_offset : nullptr;
    return true;
  }

  // False unless it is a plain tensor on the CPU.
  static bool exported(PyObject* object, DLTensor& x) {
    if (!is_a(object, host.tensor) && !is_a(object, host.parameter)) return false;
    if (host.exchange->view(object, &x) != 0) return PyErr_Clear(), false;
    return x.device_type == kDLCpu;
  }

  // Whether the storage covers the shape. FSDP and offloading shrink storages and leave shapes alone.
  bool is_stored(PyObject* object) const {
    Index last = 0, bytes, offset;
    for (int i = 0; i < axes; ++i) {
      if (shape[i] == 0) return true;
      last += (shape[i] - 1) * strides[i];
    }
    void* tensor = reinterpret_cast<char*>(object) + host.tensor_offset;
    if (!data || host.storage_bytes(tensor, &bytes) || host.storage_offset(tensor, &offset)) return false;
    return (offset + last + 1) * item_bytes() <= bytes;
  }

  // As `read`, but false unless the columns are adjacent.
  bool read_rows(PyObject* object) { return read(object) && has_adjacent_columns() && !is_negated(object); }

  bool has_adjacent_columns() const { return columns() <= 1 || strides[axes - 1] == 1; }

  // DLPack omits torch's lazy negation, as in `z.conj().imag`. Such a view has even strides, so ask only
  // where a stride of 1 does not rule it out.
  bool is_negated(PyObject* object) const {
    if (columns() > 1 && strides[axes - 1] == 1) return false;
    return own(PyObject_CallMethod(object, "is_neg", nullptr)).get() != Py_False;
  }

  Index columns() const { return shape[axes - 1]; }
  Storage storage() const { return type == kBfloat16 ? Storage::bfloat16 : type == kFloat16 ? Storage::float16 : Storage::plain; }
  Index item_bytes() const { return type % 256 / 8; }

  // Gives a matrix a third axis, of size 1. `kNone` changes nothing.
  bool insert(int axis) {
    if (axis == kNone) return true;
    if (axes != 2) return false;
    for (int i = axes++; i > axis; --i) shape[i] = shape[i - 1], strides[i] = strides[i - 1];
    shape[axis] = 1, strides[axis] = 0;
    return true;
  }

  // A large result is new memory, and faulting it in 4 KB at a time takes as long as computing it.
  void ask_for_huge_pages() const { rnncells::ask_for_huge_pages(data, shape[0] * strides[0] * item_bytes()); }
};

// A tuple of values[0..axes), leaving out values[absent].
inline Object tuple_of(const Index* values, int axes, int absent) {
  Object tuple = own(PyTuple_New(axes - (absent != kNone)));
  for (int i = 0, to = 0; i < axes; ++i)
    if (i != absent) PyTuple_SetItem(tuple.get(), to++, own(PyLong_FromLongLong(values[i])).release());
  return tuple;
}

// A new contiguous tensor of the view's type and shape, without the axis `absent`. Points the view at it.
inline Object allocate(View& x, int absent) {
  x.strides[x.axes - 1] = 1;
  for (int i = x.axes - 1; i > 0; --i)
    if (__builtin_mul_overflow(x.strides[i], x.shape[i], &x.strides[i - 1])) throw std::bad_alloc();
  const Object shape = tuple_of(x.shape, x.axes, absent), strides = tuple_of(x.strides, x.axes, absent);
  PyObject* dtype = x.type == kFloat ? host.float32 : x.type == kDouble ? host.float64 : x.type == kBfloat16 ? host.bfloat16 : host.float16;
  Object tensor = own(PyObject_CallFunctionObjArgs(host.empty, shape.get(), strides.get(), dtype, nullptr));
  View made;
  if (!made.read_new(tensor.get())) throw std::bad_alloc();
  x.data = made.data;
  return tensor;
}

}  // namespace
}  // namespace rnncells
