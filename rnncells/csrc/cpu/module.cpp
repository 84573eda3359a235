// The Python binding. Its callers are in backends/cpu and runtime/shortcut.py.
#include "tensors.h"  // Python.h has to come first

#include <thread>
#include <utility>

#include "prepared.h"
#include "shaped/binding.h"
#include "stack.h"
#include "step.h"
#include "tables.h"
#include "waiting.h"

namespace rnncells {
namespace {

bool forked = false;  // a forked child has lost the pool's threads, and would wait for them

// Once Python is exiting, it ends a daemon thread that asks for the GIL. Unwinding that thread would
// abort the process, so it waits instead, as it does from Python 3.14 on.
void take_gil(PyThreadState* state) try {
  PyEval_RestoreThread(state);
} catch (...) {
  for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
}

thread_local PyThreadState* released = nullptr;

void release_gil() {
  if (!released) released = PyEval_SaveThread();
}

// Within its scope, `release_gil` may be called.
struct RetakeGil {
  ~RetakeGil() {
    if (released) take_gil(std::exchange(released, nullptr));
  }
};

void parallel_for(Index count, RangeFunction function, void* context) {
  release_gil();
  if (host.parallel_for(0, count, 1, function, context) != 0) function(0, count, context);
}

Index threads_from(PyObject* number) { return std::min<Index>(PyLong_AsLongLong(number), forked ? 1 : host.most_threads); }

// Work that leaves the loop runs on many steps at a time, and pays for that with a trip through memory. That is
// no gain if each thread has a product's tile of rows anyway, and the weights stay in its cache. If a whole step
// is a few vectors, it is a gain even for loads and stores.
const Program* best_form(const Call& call) {
  const Program& program = *call.program;
  const Index rows = call.tokens * call.directions / (call.steps * std::max(call.threads, call.directions));
  if (!program.for_many_rows.empty() && rows >= 6 && program.weights * Index{sizeof(float)} <= machine.cache_bytes)
    return &program.for_many_rows[0];
  const bool is_tiny = call.batch * program.widest_state * Index{sizeof(float)} <= 4 * RNNCELLS_VECTOR_BYTES;
  return !program.for_tiny_steps.empty() && is_tiny && call.steps >= 8 ? &program.for_tiny_steps[0] : &program;
}

// Runs checked calls one after another.
void run_all(Run engine, Call* calls, Index count, PyObject* threads) {
  const Index most = threads_from(threads);
  if (PyErr_Occurred()) throw Raised();
  if (engine == run_float && may_round(calls[0])) engine = engine_for(kBfloat16, kBfloat16);
  thread_local Index entries = 0;
  const Index number = ++entries;
  double work = 0;
  for (Call* call = calls; call < calls + count; ++call) {
    call->threads = most, call->levels = count, call->number = number;
    call->program = best_form(*call);
    work += call->program->work * call->tokens * call->directions;
  }
  const RetakeGil retake;
  if (work > 2e5) release_gil();  // for a few microseconds on one thread, handing it over would take longer than the call
  engine(calls, count);
}

// read(bytes from lower.py), or read_shaped(bytes from shaped.py): a capsule that holds the program.
template <class Made, class From, const char* Name>
Object read_program(PyObject* const* args) {
  const char* words = PyBytes_AsString(args[0]);
  if (!words) throw Raised();
  auto program = std::make_unique<Made>();
  From(words, PyBytes_Size(args[0])).read(*program);
  Object capsule = own(PyCapsule_New(program.get(), Name, [](PyObject* self) { delete static_cast<Made*>(PyCapsule_GetPointer(self, Name)); }));
  program.release();
  return capsule;
}
constexpr auto read = read_program<Program, Reader, kCapsule>;
constexpr auto read_shaped = read_program<shaped::Program, shaped::Reader, shaped::kCapsule>;

// Runs a shaped program, unless the views do not fit it. `call` has the steps, the batch and any lengths.
bool run_on_views(PyObject* program, PyObject* division, shaped::Call call, const std::vector<View>& arrays,
                  const std::vector<View>& params, bool batch_first, bool reverse, PyObject* threads) {
  call.program = static_cast<const shaped::Program*>(PyCapsule_GetPointer(program, shaped::kCapsule));
  if (!call.program || !PyArg_ParseTuple(division, "LLLLd", &call.parts, &call.members, &call.rows, &call.chunk_steps, &call.cycles)) throw Raised();
  call.threads = threads_from(threads);
  if (PyErr_Occurred()) throw Raised();
  if (std::min({call.steps, call.batch, call.parts, call.members, call.rows, call.chunk_steps}) <= 0) return false;
  shaped::Arguments arguments;
  if (!arguments.read(call, arrays, params, batch_first, reverse)) return false;
  call.given = arguments.given.data();
  const RetakeGil retake;
  release_gil();
  (arguments.type == kFloat ? shaped::run_float : shaped::run_double)(call);
  return true;
}

// A list of tensors with any strides, where None stands for zeros.
bool read_strided(PyObject* list, std::vector<View>& views) {
  views.resize(std::max<Index>(PyList_Size(list), 0));
  for (std::size_t i = 0; i < views.size(); ++i)
    if (PyObject* x = PyList_GetItem(list, i); x != Py_None && (!views[i].read(x) || views[i].is_negated(x))) return false;
  return true;
}

// run_shaped(program, (steps, batch, batch_first, reverse), lengths, arrays, params, division, threads):
// false if the arguments do not fit. Lengths are None, or a list with the longest first.
Object run_shaped(PyObject* const* args) {
  shaped::Call call{};
  int batch_first, reverse;
  if (!PyArg_ParseTuple(args[1], "LLpp", &call.steps, &call.batch, &batch_first, &reverse)) throw Raised();
  std::vector<Index> lengths(args[2] == Py_None ? 0 : std::max<Index>(PyList_Size(args[2]), 0));
  for (Index i = 0; i < Index(lengths.size()); ++i) lengths[i] = PyLong_AsLongLong(PyList_GetItem(args[2], i));
  if (PyErr_Occurred()) throw Raised();
  bool fits = call.batch > 0;
  if (fits && args[2] != Py_None)
    fits = Index(lengths.size()) == call.batch && std::is_sorted(lengths.rbegin(), lengths.rend()) && lengths[0] <= call.steps && lengths.back() >= 0;
  call.lengths = lengths.empty() ? nullptr : lengths.data();
  std::vector<View> arrays, params;
  fits = fits && read_strided(args[3], arrays) && read_strided(args[4], params);
  return share(fits && run_on_views(args[0], args[5], call, arrays, params, batch_first, reverse, args[6]) ? Py_True : Py_False);
}

// From a Walk of backends/walk.py.
bool read_walk(PyObject* fields, Walk& walk) {
  long long steps, batch;
  int batch_first;
  PyObject *reverse, *lengths, *batch_sizes;
  if (!PyArg_ParseTuple(fields, "LLOpOO", &steps, &batch, &reverse, &batch_first, &lengths, &batch_sizes)) throw Raised();
  walk.batch_first = batch_first;
  return walk.read(steps, batch, reverse, lengths, batch_sizes);
}

// run_prepared(program, division, (places of arrays, places of params, first, is_backward), walk, given, threads):
// a list of the tensors that it made, or None if the given ones do not fit. The division is None for a flat
// program, and the walk is that of the forward pass.
Object run_prepared(PyObject* const* args) {
  PyObject *array_places, *param_places;
  long long first;
  int is_backward;
  if (!PyArg_ParseTuple(args[2], "O!O!Lp", &PyTuple_Type, &array_places, &PyTuple_Type, &param_places, &first, &is_backward)) throw Raised();
  const bool is_shaped = args[1] != Py_None;
  Walk walk;
  Prepared tensors;
  if (!read_walk(args[3], walk) || !tensors.read(array_places, param_places, args[4], walk, is_shaped)) return share(Py_None);
  if (is_shaped) {
    shaped::Call call{};
    call.steps = walk.call.steps, call.batch = walk.call.batch;
    const bool has_run = !walk.call.lengths && run_on_views(args[0], args[1], call, tensors.arrays, tensors.params,
                                                            walk.batch_first, walk.call.reverse[0], args[5]);
    return has_run ? std::move(tensors.made) : share(Py_None);
  }
  const Program& program = program_in(args[0]);
  for (Index d = 0; is_backward && d < walk.call.directions; ++d) walk.call.reverse[d] = !walk.call.reverse[d];
  Arguments arguments;
  const bool has_all = tensors.arrays.size() == program.arrays.size() && tensors.params.size() == program.params.size() * walk.call.directions;
  if (!has_all || !arguments.read(program, walk, tensors.arrays.data(), tensors.params.data(), first)) return share(Py_None);
  Call call = arguments.call();
  run_all(arguments.engine(), &call, 1, args[5]);
  return std::move(tensors.made);
}

// run(program, walk, arrays, params, first, threads): false if the arguments do not fit.
Object run(PyObject* const* args) {
  const Program& program = program_in(args[0]);
  Walk walk;
  std::vector<View> arrays(program.arrays.size());
  bool fits = read_walk(args[1], walk) && PyList_Size(args[2]) == Index(arrays.size());
  for (Index i = 0; fits && i < Index(arrays.size()); ++i)
    if (PyObject* array = PyList_GetItem(args[2], i); array != Py_None) fits = arrays[i].read_rows(array);
  const Index count = std::max<Index>(PyList_Size(args[3]), 0), directions = walk.call.directions;
  Params params(count);
  fits = fits && params.read(count, directions, [&](Index i) { return PyList_GetItem(args[3], i); });
  fits = fits && params.views.size() == program.params.size() * directions;
  Arguments arguments;
  fits = fits && arguments.read(program, walk, arrays.data(), params.views.data(), PyLong_AsLongLong(args[4]));
  if (Call call = arguments.call(); fits) run_all(arguments.engine(), &call, 1, args[5]);
  return share(fits ? Py_True : Py_False);
}

// run_stack(route, x, states, weights, names, masks, may_mix, threads): None if the arguments do not fit.
// `may_mix` may also be autocast's dtype, which means false, and that the output is best given in it.
Object run_stack(PyObject* const* args) {
  Stack stack;
  stack.wants_bfloat16 = args[6] == host.bfloat16;
  if (!stack.read(args[0], args[1], args[2], args[3], args[4], args[5], args[6] == Py_True)) return share(Py_None);
  run_all(stack.engine(), stack.calls.data(), stack.calls.size(), args[7]);
  return stack.results();
}

// run_step(route, given, weights, threads, with_fingerprint): a tuple of results, or a pair of that
// and the weights' fingerprint. None if the arguments do not fit.
Object run_step(PyObject* const* args) {
  Step step;
  if (!step.read(args[0], args[1], args[2])) return share(Py_None);
  Call call = step.arguments.call();
  run_all(step.arguments.engine(), &call, 1, args[3]);
  if (args[4] != Py_True) return std::move(step.results);
  return own(PyTuple_Pack(2, step.results.get(), step.fingerprint(args[2]).get()));
}

// divide(a tuple of the levels' programs, (steps, batch, directions, threads)): `Divisions`, as a list of tuples.
Object divide(PyObject* const* args) {
  Call call{};
  call.levels = PyTuple_Size(args[0]);
  if (call.levels < 0 || !PyArg_ParseTuple(args[1], "LLLL", &call.steps, &call.batch, &call.directions, &call.threads)) throw Raised();
  if (std::min({call.levels, call.steps, call.batch, call.directions, call.threads}) < 1 ||
      __builtin_mul_overflow(call.steps, call.batch, &call.tokens))
    return own(PyErr_Format(PyExc_ValueError, "every count must be positive, and steps * batch below 2**63"));
  std::vector<Call> calls(call.levels, call);
  for (Index i = 0; i < call.levels; ++i) {
    calls[i].program = &program_in(PyTuple_GetItem(args[0], i));
    calls[i].program = best_form(calls[i]);
  }
  Object found = own(PyList_New(0));
  for (const auto& counts : divisions_in_run_float(calls.data(), call.levels))
    if (PyList_Append(found.get(), tuple_of(counts.data(), counts.size(), kNone).get()) != 0) throw Raised();
  return found;
}

// accept(DLPack's exchange capsule, the fields of `host` up to `empty_saved`, a tuple of the next three,
// a tuple of the last two, the cache's size).
// It fills in `host` and `machine`, so it must be called before any other function.
Object accept(PyObject* const* args) {
  host.exchange = static_cast<const DLExchange*>(PyCapsule_GetPointer(*args++, "dlpack_exchange_api"));
  if (!host.exchange) throw Raised();
  if (host.exchange->major != 1 || !host.exchange->view)
    return own(PyErr_Format(PyExc_ImportError, "torch offers DLPack %u; the engine needs 1", host.exchange->major));
  for (PyObject** field : {&host.tensor, &host.parameter, &host.int8_weight, &host.float32, &host.float64,
                           &host.bfloat16, &host.float16, &host.empty, &host.empty_saved})
    *field = Py_NewRef(*args++);
  if (!PyArg_ParseTuple(args[0], "KKL", &host.storage_bytes, &host.storage_offset, &host.tensor_offset)) throw Raised();
  if (!PyArg_ParseTuple(args[1], "KL", &host.parallel_for, &host.most_threads)) throw Raised();
  machine = {PyLong_AsLongLong(args[2]), parallel_for}, pool_record = {};
  host.codes = own(PyUnicode_InternFromString("codes")).release();
  host.scales = own(PyUnicode_InternFromString("scales")).release();
  host.parameters = own(PyUnicode_InternFromString("_parameters")).release();
  host.requires_grad = own(PyUnicode_InternFromString("requires_grad")).release();
  host.grad_fn = own(PyUnicode_InternFromString("grad_fn")).release();
  return share(Py_None);
}

Object has_bfloat16(PyObject* const*) { return share(engine_for(kBfloat16, kBfloat16) != run_float ? Py_True : Py_False); }

// set_bfloat16_test(program, function): see Program::bfloat16_test. The function is never released.
Object set_bfloat16_test(PyObject* const* args) {
  const_cast<Program&>(program_in(args[0])).bfloat16_test = share(args[1]).release();
  return share(Py_None);
}

Object vector_bytes(PyObject* const*) { return own(PyLong_FromLong(RNNCELLS_VECTOR_BYTES)); }

Object operations(PyObject* const*) {
#define X(name, ...) #name " "
  return own(PyUnicode_FromString(RNNCELLS_ELEMENTWISE(X) RNNCELLS_MOVES(X)));
#undef X
}

template <Object (*Function)(PyObject* const*), int Count>
PyObject* guarded(PyObject*, PyObject* const* args, Py_ssize_t count) try {
  if (count != Count) return PyErr_Format(PyExc_ImportError, "the CPU engine was built from other sources");
  Object result = Function(args);
  return PyErr_Occurred() ? nullptr : result.release();
} catch (const Raised&) {
  return nullptr;
} catch (const std::bad_alloc&) {
  return PyErr_NoMemory();
} catch (const std::exception& error) {
  return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
}

#define RNNCELLS_METHOD(name, count) \
  {#name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(guarded<name, count>)), METH_FASTCALL, nullptr}

PyMethodDef methods[] = {
    RNNCELLS_METHOD(accept, 13), RNNCELLS_METHOD(has_bfloat16, 0), RNNCELLS_METHOD(operations, 0),
    RNNCELLS_METHOD(set_bfloat16_test, 2),
    RNNCELLS_METHOD(read, 1),   RNNCELLS_METHOD(run, 6),          RNNCELLS_METHOD(run_stack, 8),
    RNNCELLS_METHOD(read_shaped, 1), RNNCELLS_METHOD(run_shaped, 7), RNNCELLS_METHOD(vector_bytes, 0),
    RNNCELLS_METHOD(run_step, 5), RNNCELLS_METHOD(run_prepared, 6), RNNCELLS_METHOD(divide, 2),
    {},
};

}  // namespace
}  // namespace rnncells

PyMODINIT_FUNC RNNCELLS_JOIN(PyInit__, RNNCELLS_BUILD)() {
  static PyModuleDef definition = {
      PyModuleDef_HEAD_INIT, "engine", nullptr, -1, rnncells::methods, nullptr, nullptr, nullptr, nullptr};
  using namespace rnncells;
  if (!beds) beds = new Bed[kBeds];
  // Threads that the child has lost may have been in the old beds.
  call_in_forked_children([] { forked = true, beds = new Bed[kBeds]; });
  return PyModule_Create(&definition);
}
