// A whole call of a layer or a cell: programs in levels, each reading the output of the one below.
//
// A streaming step takes a few microseconds, less than Python needs to check its tensors and make
// its results. So both are done here; runtime/shortcut.py describes the arguments.
#pragma once

#include <optional>

#include "arguments.h"

namespace rnncells {
namespace {

constexpr char kCapsule[] = "rnncells.program";

inline const Program& program_in(PyObject* capsule) {
  const void* program = PyCapsule_GetPointer(capsule, kCapsule);
  if (!program) throw Raised();
  return *static_cast<const Program*>(program);
}

class Stack {
 public:
  enum Form { kLayer, kUnroll, kStep };  // only a layer's states have a level axis; kStep has no time axis

  std::vector<Call> calls;     // one for each level
  bool wants_bfloat16 = false;  // for the output of float32 inference, under autocast

  Run engine() const { return levels_[0].engine(); }

  // `route` is (programs, levels, reverse, batch_first, form), and `masks` is None or
  // (lengths or a mask, batch_sizes, a further input for all levels).
  bool read(PyObject* route, PyObject* x, PyObject* states, PyObject* weights, PyObject* names, PyObject* masks,
            bool may_mix) {
    const Index count = PyLong_AsLongLong(PyTuple_GetItem(route, 1));
    form_ = Form(PyLong_AsLong(PyTuple_GetItem(route, 4)));
    auto mask = [&](int i) { return masks == Py_None ? Py_None : PyTuple_GetItem(masks, i); };
    if (!read_input(x, PyTuple_GetItem(route, 2), PyTuple_GetItem(route, 3) == Py_True, mask(0), mask(1))) return false;
    const Index directions = walk_.call.directions;
    if (may_mix && x_.type == kFloat16) return false;  // the results would not have autocast's type
    if (!read_weights(weights, names, count * directions, may_mix)) return false;
    const Object variant = own(PyLong_FromLong((walk_.call.steps > 1) + 2 * params_->has_int8));
    programs_ = own(PyObject_GetItem(PyTuple_GetItem(route, 0), variant.get()));
    if (PyTuple_Size(programs_.get()) != count) return false;

    const Program& lowest = program_in(PyTuple_GetItem(programs_.get(), 0));
    const Index per_level = lowest.params.size() * directions;
    if (Index(params_->views.size()) != count * per_level) return false;
    if (!read_given(lowest, mask(2), states, count * directions, may_mix)) return false;
    levels_.resize(count);
    calls.resize(count);
    for (Index i = 0; i < count; ++i) {
      const Program& program = program_in(PyTuple_GetItem(programs_.get(), i));
      if (program.arrays.size() != arrays_.size() || program.params.size() != lowest.params.size()) return false;
      make_results(program, i, x, wants_bfloat16 && i == count - 1 && !params_->has_int8);
      if (!levels_[i].read(program, walk_, arrays_.data(), params_->views.data() + i * per_level, i * directions)) return false;
      if (levels_[i].engine() != engine()) return false;
      calls[i] = levels_[i].call();
    }
    return true;
  }

  // For kStep, the new state. Else the output, the final state and, in training, the tensors for backward.
  Object results() const {
    PyObject* state = PyTuple_Size(finals_.get()) == 1 ? PyTuple_GetItem(finals_.get(), 0) : finals_.get();
    return form_ == kStep ? share(state) : own(PyTuple_Pack(kept_ ? 3 : 2, output_.get(), state, kept_.get()));
  }

 private:
  bool read_input(PyObject* x, PyObject* reverse, bool batch_first, PyObject* lengths, PyObject* batch_sizes) {
    if (!x_.read_rows(x) || !engine_for(x_.type, x_.type)) return false;
    state_axis_ = form_ == kLayer ? kNone : 0;
    if (batch_sizes != Py_None) {
      View sizes;
      if (!sizes.read(batch_sizes) || sizes.type != kInt64 || sizes.axes != 1 || sizes.shape[0] < 1) return false;
      const Index batch = *reinterpret_cast<const Index*>(sizes.data);
      return x_.axes == 2 && batch <= x_.shape[0] && walk_.read(sizes.shape[0], batch, reverse, lengths, batch_sizes);
    }
    if (form_ == kStep) sequence_axis_ = 0;
    walk_.is_unbatched = form_ == kLayer && x_.axes == 2;
    if (walk_.is_unbatched) sequence_axis_ = state_axis_ = 1;
    const int time = walk_.batch_first = batch_first && sequence_axis_ == kNone;
    if (!x_.insert(sequence_axis_) || x_.axes != 3) return false;
    return walk_.read(x_.shape[time], x_.shape[1 - time], reverse, lengths, batch_sizes);
  }

  // `weights` is a list, or with `names` a module's __dict__; then each must be a registered parameter.
  bool read_weights(PyObject* weights, PyObject* names, Index groups, bool may_mix) {
    const Object items = own(PySequence_Tuple(names == Py_None ? weights : names));
    const Index count = PyTuple_Size(items.get());
    PyObject* registered = names == Py_None ? nullptr : PyDict_GetItem(weights, host.parameters);
    auto item = [&](Index i) -> PyObject* {
      PyObject* found = PyTuple_GetItem(items.get(), i);
      if (names == Py_None) return found;
      return registered && !PyDict_GetItem(weights, found) ? PyDict_GetItem(registered, found) : nullptr;
    };
    if (!params_.emplace(count).read(count, groups, item)) return false;
    return may_mix || std::all_of(params_->views.begin(), params_->views.end(),
                                  [&](const View& x) { return x.type == x_.type || x.type == kInt8; });
  }

  // The inputs and the initial states, which are the first of a program's arrays. Under autocast
  // the final states are float, so that the next call starts from what this one reached.
  bool read_given(const Program& program, PyObject* further, PyObject* states, Index entries, bool may_mix) {
    arrays_.resize(program.arrays.size());
    arrays_[given_++] = x_;
    if (x_.columns() != program.arrays[0].width) return false;
    if (further != Py_None && !arrays_[given_++].read_rows(further)) return false;
    const Index count = program.count(ArrayKind::initial);
    if (program.count(ArrayKind::input) != given_ || program.count(ArrayKind::output) != (form_ != kStep)) return false;
    if (states != Py_None && count > 1 && !(PyTuple_Check(states) && PyTuple_Size(states) == count)) return false;
    for (Index i = 0; i < count; ++i) {
      View& state = arrays_[given_++];
      if (states == Py_None) continue;
      if (!state.read_rows(count > 1 ? PyTuple_GetItem(states, i) : states) || !state.insert(state_axis_)) return false;
      if (!may_mix && state.type != x_.type) return false;
    }
    const Type type = may_mix && x_.type == kBfloat16 ? kFloat : x_.type;
    finals_ = own(PyTuple_New(count));
    for (Index i = 0, at = given_ + (form_ != kStep); i < count; ++i, ++at) {
      arrays_[at] = {nullptr, type, 3, {entries, walk_.call.batch, program.arrays[at].width}, {}};
      PyTuple_SetItem(finals_.get(), i, allocate(arrays_[at], state_axis_).release());
    }
    return true;
  }

  // Allocates a level's results. Inference alternates between two outputs; training keeps them all for backward.
  void make_results(const Program& program, Index level, PyObject* x, bool is_bfloat16) {
    if (form_ == kStep) return;
    const bool trains = program.arrays.back().kind == ArrayKind::saved;
    View& y = arrays_[given_];
    if (trains && level == 0) kept_ = own(PyList_New(0));
    if (trains && level > 0) keep(std::move(output_));
    if (level > 0) std::swap(arrays_[0], y), std::swap(output_, spare_);
    if (is_bfloat16) retired_ = std::move(output_);  // a lower level will still read it
    if (!output_) {
      y = x_;
      if (is_bfloat16) y.type = kBfloat16;
      y.shape[y.axes - 1] = program.arrays[given_].width * walk_.call.directions;
      output_ = allocate(y, sequence_axis_);
    }
    if (!trains) return;
    const Index width = program.arrays.back().width * walk_.call.directions;
    const Index padded[] = {walk_.call.steps, walk_.call.batch, width}, packed[] = {x_.shape[0], width};
    const Object shape = tuple_of(x_.axes == 3 ? padded : packed, x_.axes, kNone);
    Object saved = own(PyObject_CallFunctionObjArgs(host.empty_saved, shape.get(), x, nullptr));
    if (!arrays_.back().read_new(saved.get())) throw std::bad_alloc();
    keep(std::move(saved));
  }

  void keep(Object tensor) {
    if (PyList_Append(kept_.get(), tensor.get()) != 0) throw Raised();
  }

  Form form_;
  std::vector<Arguments> levels_;
  Walk walk_;
  View x_;
  int sequence_axis_ = kNone, state_axis_ = kNone;  // axes of size 1 that the caller's tensors omit
  std::optional<Params> params_;
  std::vector<View> arrays_;  // of the level being read
  Index given_ = 0;
  Object programs_, output_, spare_, retired_, finals_, kept_;
};

}  // namespace
}  // namespace rnncells
