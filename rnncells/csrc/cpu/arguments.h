// Checks tensors against a program, and makes a Call of them. False means that they do not fit.
#pragma once

#include <numeric>

#include "tensors.h"

namespace rnncells {
namespace {

using Run = void (*)(const Call*, Index);

// The engine for arrays of one type and weights of another; null if there is none.
inline Run engine_for(Type arrays, Type weights) {
  Run int8 = run_int8, bfloat16 = run_float;
#ifdef RNNCELLS_AVX512
  if (has_vnni()) int8 = run_vnni;
  if (has_avx512_bfloat16()) bfloat16 = run_bfloat16;
#elif defined(__aarch64__)
  if (has_sdot()) int8 = run_sdot;
#ifdef __linux__
  if (has_fast_bfdot()) bfloat16 = run_bfloat16;
#endif
#endif
  if (weights != arrays) return arrays == kFloat && weights == kInt8 ? int8 : nullptr;
#if defined(RNNCELLS_AVX512) || defined(RNNCELLS_AVX2) || defined(__aarch64__)
  if (arrays == kFloat16) return run_float;
#endif
  return arrays == kFloat ? run_float : arrays == kDouble ? run_double : arrays == kBfloat16 ? bfloat16 : nullptr;
}

// Whether float32 calls are to multiply in bfloat16. That pays only if the weights are packed, which rounds
// them once. So a short call, such as a streaming step, does not even ask.
inline bool may_round(const Call& call) {
  PyObject* test = static_cast<PyObject*>(call.program->bfloat16_test);
  if (!test || call.steps == 1 || call.tokens < 16 || call.program->work * call.tokens < 1e6) return false;
  if (call.arrays[0].storage != Storage::plain) return false;
  return engine_for(kBfloat16, kBfloat16) != run_float && own(PyObject_CallNoArgs(test)).get() == Py_True;
}

// The steps that a call visits; see backends/walk.py.
class Walk {
 public:
  Call call{};  // without a program and its tensors
  bool batch_first = false, is_unbatched = false;

  bool read(Index steps, Index batch, PyObject* reverse, PyObject* lengths, PyObject* batch_sizes) {
    call.steps = steps, call.batch = batch, call.directions = PyTuple_Size(reverse);
    if (steps < 1 || batch < 1 || __builtin_mul_overflow(steps, batch, &call.tokens)) return false;
    if (call.directions < 1 || call.directions > 2) return false;
    for (Index d = 0; d < call.directions; ++d) call.reverse[d] = PyObject_IsTrue(PyTuple_GetItem(reverse, d));
    if (lengths == Py_None && batch_sizes == Py_None) return true;
    order_.resize(batch);
    std::iota(order_.begin(), order_.end(), 0);
    if (!(batch_sizes == Py_None ? read_lengths(lengths) : read_batch_sizes(batch_sizes))) return false;
    call.tokens = std::accumulate(lengths_.begin(), lengths_.end(), Index{0});
    call.order = order_.data();
    call.lengths = lengths_.data();
    return true;
  }

 private:
  static bool read_counts(PyObject* object, Index size, Index most, std::vector<Index>& counts) {
    View x;
    if (!x.read(object) || x.type != kInt64 || x.axes != 1 || x.shape[0] != size) return false;
    counts.resize(size);
    for (Index i = 0; i < size; ++i) counts[i] = reinterpret_cast<const Index*>(x.data)[i * x.strides[0]];
    return std::all_of(counts.begin(), counts.end(), [&](Index n) { return 0 <= n && n <= most; });
  }

  bool read_lengths(PyObject* lengths) {
    if (!read_counts(lengths, call.batch, call.steps, lengths_) && !read_mask(lengths)) return false;
    std::stable_sort(order_.begin(), order_.end(), [&](Index a, Index b) { return lengths_[a] > lengths_[b]; });
    std::sort(lengths_.rbegin(), lengths_.rend());
    return true;
  }

  // A mask stands for lengths, and for the places of the steps that they count.
  bool read_mask(PyObject* mask) {
    View x;
    if (!x.read(mask) || x.type != kBool || x.axes != (is_unbatched ? 1 : 2)) return false;
    const int time = batch_first;
    if (x.shape[time] != call.steps || (!is_unbatched && x.shape[1 - time] != call.batch)) return false;
    lengths_.resize(call.batch);
    places_.resize(call.steps * call.batch);
    for (Index row = 0; row < call.batch; ++row) {
      const char* flags = x.data + (is_unbatched ? 0 : row * x.strides[1 - time]);
      Index *places = &places_[row * call.steps], front = 0, back = call.steps - 1;
      for (Index step = 0; step < call.steps; ++step) {  // with no branch, since holes come at random
        const bool is_real = flags[step * x.strides[time]];
        places[front] = places[back] = step;
        front += is_real, back -= !is_real;
      }
      lengths_[row] = front;
    }
    call.places = places_.data();
    return true;
  }

  bool read_batch_sizes(PyObject* batch_sizes) {
    if (!read_counts(batch_sizes, call.steps, call.batch, starts_)) return false;
    if (!std::is_sorted(starts_.rbegin(), starts_.rend())) return false;
    lengths_.assign(call.batch, 0);
    for (Index t = call.steps, row = 0; t > 0; --t)
      while (row < starts_[t - 1]) lengths_[row++] = t;
    std::exclusive_scan(starts_.begin(), starts_.end(), starts_.begin(), Index{0});
    call.starts = starts_.data();
    return true;
  }

  std::vector<Index> order_, lengths_, starts_, places_;
};

// The parameters of one program or of several. A group is those of one direction of one program.
class Params {
 public:
  std::vector<View> views;  // in each group, the scales of int8 weights follow the rest
  bool has_int8 = false;

  explicit Params(Index count) {
    views.reserve(2 * count);
    held_.reserve(2 * count);
  }

  template <class Item>
  bool read(Index count, Index groups, Item item) {
    if (groups < 1 || count % groups) return false;
    for (Index first = 0, size = count / groups; first < count; first += size) {
      for (Index i = first; i < first + size; ++i) {
        PyObject* param = item(i);
        const bool is_int8 = param && is_a(param, host.int8_weight);
        has_int8 |= is_int8;
        if (!param || !add(is_int8 ? own(PyObject_GetAttr(param, host.codes)) : share(param))) return false;
        if (!is_int8 && views.back().type == kInt8) return false;
      }
      for (Index i = first; has_int8 && i < first + size; ++i)
        if (PyObject* param = item(i); param && is_a(param, host.int8_weight))
          if (!add(own(PyObject_GetAttr(param, host.scales)))) return false;
    }
    return true;
  }

 private:
  bool add(Object tensor) { return views.emplace_back().read_rows(held_.emplace_back(std::move(tensor)).get()); }

  std::vector<Object> held_;  // kept alive, since another thread may replace them in their module
};

class Arguments {
 public:
  // `arrays` has a view for each of the program's, and `params` one for each direction's parameters.
  // A state tensor may hold all levels of a layer; this call's directions start at index `first`.
  bool read(const Program& program, const Walk& walk, const View* arrays, const View* params, Index first) {
    call_ = walk.call;
    call_.program = &program;
    const Index count = program.arrays.size(), per_direction = program.params.size();
    tensors_.resize(count + per_direction * call_.directions);
    call_.arrays = tensors_.data();
    call_.params = tensors_.data() + count;
    Type type = kNone, weights = kNone;
    bool rounds = false;
    for (Index i = 0; i < count; ++i) {
      const Array& array = program.arrays[i];
      const View& x = arrays[i];
      if (x.axes == 0 && (array.kind == ArrayKind::input || array.kind == ArrayKind::initial)) {
        tensors_[i] = {zeros(program), 0, 0, 0};
        continue;
      }
      // The first array's type is that of the products. Beside bfloat16, any other may be float.
      const bool is_float = type == kBfloat16 && (x.type == kFloat || array.kind == ArrayKind::saved);
      const bool is_rounded = type == kFloat && x.type == kBfloat16 && array.kind == ArrayKind::output;
      if (x.axes == 0 || !(is_float ? x.type == kFloat : is_rounded || agree(type, x.type))) return false;
      rounds |= is_rounded;
      if (!(array.is_state() ? read_state(array, x, first, tensors_[i]) : read_sequence(array, x, walk, tensors_[i])))
        return false;
      if (array.kind == ArrayKind::saved && array.width && !lay_out_saved(array, x, tensors_[i])) return false;
      tensors_[i].storage = x.storage();
      if (array.kind == ArrayKind::output || array.kind == ArrayKind::saved) x.ask_for_huge_pages();
    }
    for (Index d = 0, to = count; d < call_.directions; ++d)
      for (Index i = 0; i < per_direction; ++i) {
        const Param& param = program.params[i];
        const View& x = *params++;
        if (x.axes != param.axes || x.columns() != param.columns || (x.axes == 2 && x.shape[0] != param.rows)) return false;
        const Role role = program.roles[i];
        const bool is_float = type == kBfloat16 && x.type == kFloat;
        const Type counted = is_float ? type : x.type;
        if ((role.is_weight && !agree(weights, counted)) || (role.is_vector && counted != type)) return false;
        if (role.is_gradient && x.type != (type == kBfloat16 ? kFloat : type)) return false;
        tensors_[to++] = {x.data, 0, x.axes == 2 ? x.strides[0] : 0, 0, x.storage()};
      }
    engine_ = engine_for(type, weights == kNone ? type : weights);
    if (engine_ == run_float && type != kFloat && !program.takes_halves) return false;
    return engine_ && (weights != kInt8 || (program.takes_int8 && !rounds));
  }

  Run engine() const { return engine_; }
  const Call& call() const { return call_; }

 private:
  // Whether `type` is the expected one. The first type seen sets the expectation.
  static bool agree(Type& expected, Type type) { return (expected = expected == kNone ? type : expected) == type; }

  // A row of zeros, wide enough to stand in for any array that was given as None, in any type.
  void* zeros(const Program& program) {
    if (zeros_.empty())
      zeros_.resize(std::max_element(program.arrays.begin(), program.arrays.end(), [](Array a, Array b) {
                      return a.width < b.width;
                    })->width);
    return zeros_.data();
  }

  bool read_state(const Array& array, const View& x, Index first, Tensor& tensor) {
    if (x.axes != 3 || x.shape[1] != call_.batch || x.shape[2] != array.width) return false;
    if (entries_ == kNone) entries_ = x.shape[0];
    if (x.shape[0] != entries_ || first < 0 || first + call_.directions > entries_) return false;
    tensor = {x.data + first * x.strides[0] * x.item_bytes(), 0, x.strides[1], x.strides[0]};
    return true;
  }

  bool read_sequence(const Array& array, const View& x, const Walk& walk, Tensor& tensor) const {
    const bool shared = array.kind == ArrayKind::input && x.columns() == array.width;
    if (!shared && x.columns() != array.width * call_.directions) return false;
    const Index direction = shared ? 0 : array.width;
    if (call_.starts) {
      tensor = {x.data, x.strides[0], x.strides[0], direction};
      return x.axes == 2 && x.shape[0] == call_.tokens;
    }
    if (x.axes != 3) return false;
    const int time = walk.batch_first && array.kind != ArrayKind::saved;
    tensor = {x.data, x.strides[time], x.strides[1 - time], direction};
    return x.shape[time] == call_.steps && x.shape[1 - time] == call_.batch;
  }

  // Padding stays where the shape puts it, since runtime/operators.py clears it.
  bool lay_out_saved(const Array& array, const View& x, Tensor& tensor) const {
    if (!call_.starts && call_.tokens < call_.steps * call_.batch) return true;
    tensor = {x.data, call_.starts ? 1 : call_.batch, 1, array.width * call_.tokens, Storage::plain, call_.tokens};
    Index size = 1;
    for (int i = x.axes - 1; i >= 0; size *= x.shape[i--])
      if (x.shape[i] > 1 && x.strides[i] != size) return false;
    return true;
  }

  Call call_{};
  Run engine_ = nullptr;
  std::vector<Tensor> tensors_;
  std::vector<double> zeros_;
  Index entries_ = kNone;  // the length of each state tensor's first axis
};

}  // namespace
}  // namespace rnncells
