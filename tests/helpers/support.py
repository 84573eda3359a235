"""What the tests share: the back ends to force, and comparison with a float64 reference."""

import contextlib
import copy
import importlib.util
import os
from unittest import mock

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_leaves, tree_map_only

import rnncells
from rnncells.backends import cpu, interpreter
from rnncells.runtime import entrance, routing

CPU_TARGETS = [f"cpu-{build}" for build in cpu.builds()]
GPU_TARGETS = ["triton"] if importlib.util.find_spec("triton") else []
GPU_TARGETS += ["cuda"] if torch.cuda.is_available() else []
TARGETS = ["reference", "interpreter", *CPU_TARGETS, *GPU_TARGETS]
# With no card, "cuda" runs on the PTX emulator, where each new kernel takes a run of NVRTC.
IS_EMULATED = GPU_TARGETS == ["triton"] and importlib.util.find_spec("cuda") is not None
EMULATED_TARGETS = ["cuda"] if IS_EMULATED else []
# A full run takes every case and every kernel, where the suite takes a sample.
IS_FULL = "RNNCELLS_FULL" in os.environ

# For 4 steps of 3 rows.
MASKS = {"lengths": [4, 0, 2], "resets": [[1, 0, 0], [0, 1, 1], [1, 0, 1], [0, 0, 0]]}

# Relative to the largest magnitude in the expected tensor, or to 1 if that is smaller.
TOLERANCE = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 1e-2, torch.bfloat16: 6e-2}


@contextlib.contextmanager
def on_target(name):
    """Forces the back end; gives the device that its tensors must be on."""
    backend, _, build = name.partition("-")
    with contextlib.ExitStack() as stack:
        if build:
            module = cpu.load(build)
            stack.enter_context(mock.patch.object(cpu, "engine", lambda: module))
        if backend == "interpreter":  # the planner's programs without the engine
            stack.enter_context(mock.patch.object(cpu, "run", _interpreted))
            stack.enter_context(mock.patch.object(routing, "is_plain_cpu_call", lambda: False))
            stack.enter_context(mock.patch.object(cpu, "multiplies_in", lambda dtype: False))
            backend = "cpu"
        if backend in ("triton", "cuda"):  # float32 is held to float32's tolerance
            stack.enter_context(tf32(False))
        if backend in EMULATED_TARGETS:
            stack.enter_context(
                importlib.import_module("helpers.ptx").emulated(interpret_triton=True)
            )
        stack.enter_context(rnncells.use_backend(backend))
        on_gpu = backend in ("triton", "cuda") and torch.cuda.is_available()
        yield torch.device("cuda" if on_gpu else "cpu")


def _interpreted(program, walk, arrays, params, first_entry):
    """The interpreter in the engine's place, which reads None as zeros."""
    directions, x = len(walk.reverse), arrays[0]
    leading = {"initial": (directions, walk.batch), "input": x.shape[:-1]}
    arrays = [
        x.new_zeros(*leading[array.kind], array.width) if given is None else given
        for array, given in zip(program.arrays, arrays, strict=True)
    ]
    interpreter.run(program, walk, arrays, params)


def run_step(*args, **kwargs):
    """Runs equations through the general entrance; the arguments are those of its ``Call``."""
    return entrance.run(entrance.Call(*args, **kwargs))


@contextlib.contextmanager
def tf32(allowed):
    """Sets both TF32 flags: cuDNN's, which stock layers follow, and matmul's, for other steps."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    before = cudnn.allow_tf32, matmul.allow_tf32, matmul.fp32_precision
    cudnn.allow_tf32 = matmul.allow_tf32 = allowed
    try:
        yield
    finally:
        cudnn.allow_tf32, matmul.allow_tf32, matmul.fp32_precision = before


@contextlib.contextmanager
def float32_as_bfloat16(operation):
    """Lets the CPU's "matmul" or "rnn" multiply in bfloat16."""
    flags = getattr(torch.backends.mkldnn, operation)
    before, flags.fp32_precision = flags.fp32_precision, "bf16"
    try:
        yield
    finally:
        flags.fp32_precision = before


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def tensors(tree):
    """The floating-point tensors in a result, a packed sequence's data included."""
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor) and x.is_floating_point()]


def assert_close(actual, expected, dtype=None):
    actual, expected = tensors(actual), tensors(expected)
    assert len(actual) == len(expected) > 0
    for i, (a, e) in enumerate(zip(actual, expected, strict=True)):
        scale = max(1.0, e.detach().abs().max().item()) if e.numel() else 1.0
        torch.testing.assert_close(
            a.detach().cpu().double(),
            e.detach().cpu().double(),
            rtol=0,
            atol=TOLERANCE[dtype or a.dtype] * scale,
            msg=lambda message, i=i: f"tensor {i}: {message}",
        )


def convert(tree, device, dtype):
    """A copy of the arguments whose floating-point tensors are leaves that need gradients."""

    def leaf(x):
        if isinstance(x, PackedSequence):
            return x._replace(data=leaf(x.data)).to(device)
        if not x.is_floating_point():
            return x.to(device)
        return x.detach().to(device, dtype, copy=True).requires_grad_()

    is_packed = lambda x: isinstance(x, PackedSequence)  # noqa: E731
    return tree_map_only((torch.Tensor, PackedSequence), leaf, tree, is_leaf=is_packed)


def evaluate(module, args, device="cpu", dtype=torch.float64, call=None, **kwargs):
    """A copy of the module's results, and all gradients under a fixed random upstream gradient."""
    module, args = copy.deepcopy(module).to(device, dtype), convert(args, device, dtype)
    torch.manual_seed(1)
    results = tensors(call(module, *args, **kwargs) if call else module(*args, **kwargs))
    generator = torch.Generator().manual_seed(2)
    upstream = [torch.randn(y.shape, generator=generator).to(y) for y in results]
    sources = [x for x in (*tensors(args), *module.parameters()) if x.requires_grad]
    loss = sum((y * g).sum() for y, g in zip(results, upstream, strict=True))
    return results, torch.autograd.grad(loss, sources, allow_unused=True, materialize_grads=True)


def check(module, args, expected, device, dtype=torch.float32, call=None, **kwargs):
    """Compares training, and inference, which runs other programs, with ``evaluate``'s answer."""
    assert_close(evaluate(module, args, device, dtype, call, **kwargs), expected, dtype)
    module, args = copy.deepcopy(module).to(device, dtype), convert(args, device, dtype)
    with torch.no_grad():
        torch.manual_seed(1)
        results = call(module, *args, **kwargs) if call else module(*args, **kwargs)
    assert_close(results, expected[0], dtype)


def train_once(layer, x):
    """The output, and the gradients of its sum for the parameters. The layer is not copied."""
    y = layer(x)[0]
    return [y, *torch.autograd.grad(y.sum(), list(layer.parameters()))]


KINDS = {
    "lstm": ("LSTM", {}),
    "lstmp": ("LSTM", {"proj_size": 3}),
    "gru": ("GRU", {}),
    "tanh": ("RNN", {}),
    "relu": ("RNN", {"nonlinearity": "relu"}),
}


def twins(kind, *args, **kwargs):
    """Our layer and torch's, with the same weights."""
    name, options = KINDS[kind]
    theirs = getattr(torch.nn, name)(*args, **options | kwargs)
    ours = getattr(rnncells, name)(*args, **options | kwargs)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def random_state(layer, *batch):
    entries = layer.num_layers * (1 + layer.bidirectional)
    h = torch.randn(entries, *batch, layer.proj_size or layer.hidden_size)
    return (h, torch.randn(entries, *batch, layer.hidden_size)) if layer.mode == "LSTM" else h


CELLS = {
    "tanh": lambda: rnncells.RNNCell(4, 7),
    "relu": lambda: rnncells.RNNCell(4, 7, activation="relu"),
    "gru": lambda: rnncells.GRUCell(4, 7),
    "lstm": lambda: rnncells.LSTMCell(4, 7),
    "lstmp": lambda: rnncells.LSTMPCell(4, 7, 3),
}
