"""One call of a program: its tensors as kernels want them, and its cuBLAS tasks."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rnncells.backends.gpu.memory import Buffer
from rnncells.backends.gpu.regimes import Precision, is_cublas_precision, precision_of
from rnncells.backends.gpu.tasks import (
    GradientTask,
    LoopTask,
    ProductTask,
    Span,
    Task,
    TaskList,
    list_tasks,
)
from rnncells.backends.precision import without_autocast
from rnncells.backends.storage import check_storage
from rnncells.backends.walk import Walk
from rnncells.compiler.ir.operations import has
from rnncells.compiler.ir.program import Program

FULL, LENGTHS, PACKED = range(3)  # rows have all steps, are padded to them, or are packed


class Variant(NamedTuple):
    """The facts about a call that its kernels are compiled for. T and B are never among them."""

    device: torch.device
    dtype: torch.dtype
    precision: Precision
    directions: int
    ends: int  # FULL, LENGTHS or PACKED
    shared: tuple[bool, ...]  # for each array, whether two directions read the same columns
    by_cublas: bool = True  # if not, products outside the loop need kernels too
    # In a 16-bit call, the numbers of the arrays and of the parameters that are float32.
    precise_arrays: frozenset[int] = frozenset()
    precise_params: frozenset[int] = frozenset()

    @property
    def precise(self) -> torch.dtype:
        """The dtype of the arithmetic."""
        return torch.float64 if self.dtype == torch.float64 else torch.float32

    def dtype_of(self, buffer: Buffer) -> torch.dtype:
        return self.precise if buffer.precise else self.dtype

    def dtype_of_param(self, param: int) -> torch.dtype:
        return self.precise if param in self.precise_params else self.dtype

    def list_tasks(self, program: Program) -> TaskList:
        return list_tasks(program, self.shared, self.ends == LENGTHS, self.precise_arrays)


def variant_of(
    program: Program, walk: Walk, arrays: Sequence[Tensor], params: Sequence[Tensor]
) -> Variant:
    """The call's variant. Products take the first array's dtype, which the weights must have."""
    x, directions = arrays[0], len(walk.reverse)
    ends = PACKED if walk.batch_sizes is not None else FULL if walk.lengths is None else LENGTHS
    shared = tuple(
        directions > 1 and array.kind == "input" and tensor.shape[-1] == array.width
        for array, tensor in zip(program.arrays, arrays, strict=True)
    )
    precision = precision_of(x.dtype, program.is_layer)
    by_cublas = is_cublas_precision(x.dtype, precision)
    variant = Variant(x.device, x.dtype, precision, directions, ends, shared, by_cublas)
    if precision != "half":
        return variant
    count, (weights, _) = len(program.params), _read_params(program)
    singles = {i % count for i, p in enumerate(params) if p.dtype == torch.float32}
    return variant._replace(
        precise_arrays=frozenset(i for i, y in enumerate(arrays) if y.dtype == torch.float32),
        precise_params=frozenset(singles - weights),
    )


def _read_params(program: Program) -> tuple[set[int], set[int]]:
    """The parameters that products read, and all that are read. The others are gradients."""
    if (found := program.compiled.get(_read_params)) is None:
        readers = [x for x in program.nodes() if has(x, "param") and not has(x, "effect")]
        weights = {block.array for x in program.nodes("dot") for block in x.blocks}
        read = {block.array for x in readers for block in x.blocks}
        found = program.compiled[_read_params] = weights, read
    return found


def run(
    for_task: Callable[[Task, Program, Variant, TaskList], Callable[[GpuCall], None] | None],
    program: Program,
    walk: Walk,
    arrays: Sequence[Tensor],
    params: Sequence[Tensor],
) -> None:
    """A back end's ``run``. ``for_task`` makes the kernel for a task, once for each variant."""
    variant = variant_of(program, walk, arrays, params)
    _check(program, variant, walk, arrays, params)
    built = program.compiled.get((for_task, variant))
    if built is None:
        work = variant.list_tasks(program)
        kernels = [for_task(task, program, variant, work) for task in work.tasks]
        built = program.compiled[for_task, variant] = work, kernels
    GpuCall(variant, built[0], walk, arrays, params).run(built[1])


def _check(
    program: Program,
    variant: Variant,
    walk: Walk,
    arrays: Sequence[Tensor],
    params: Sequence[Tensor],
) -> None:
    """Kernels trust their tensors, which ``.data`` may have changed since the forward pass."""
    _, read = _read_params(program)
    tokens = walk.steps * walk.batch if walk.batch_sizes is None else int(walk.batch_sizes.sum())
    counts = [
        (walk.batch if array.kind in ("initial", "final") else tokens)
        * (array.width if shared else array.width * variant.directions)
        for array, shared in zip(program.arrays, variant.shared, strict=True)
    ]
    fits = [
        x.numel() == n and (x.dtype == variant.dtype or i in variant.precise_arrays)
        for i, (x, n) in enumerate(zip(arrays, counts, strict=True))
    ]
    fits += [
        p.shape == shape
        and (p.dtype in (variant.dtype, variant.dtype_of_param(i)) or i not in read)
        for p, (i, shape) in zip(params, itertools.cycle(enumerate(program.params)))
    ]
    tensors = (*arrays, *params)
    if not all(fits) or any(x.device != variant.device for x in tensors):
        found = ", ".join(f"{tuple(x.shape)} {x.dtype} on {x.device}" for x in tensors)
        raise ValueError(f"the tensors do not fit the loop: {found}")
    check_storage(tensors)


class GpuCall:
    """One call's tensors, each contiguous and aligned to 16 bytes.

    Step t of row b is token ``t * time_stride + b * row_stride``; with ``LENGTHS`` it is padding
    unless ``t < bounds[b]``. With ``PACKED`` it is token ``bounds[t] + b``, if that is less than
    ``bounds[t + 1]``. ``saved`` has this order too, since only the back end that wrote it reads it.
    The ``clock`` starts with the steps that a loop takes, which may be fewer than the tensors have.
    """

    def __init__(
        self,
        variant: Variant,
        work: TaskList,
        walk: Walk,
        arrays: Sequence[Tensor],
        params: Sequence[Tensor],
    ) -> None:
        self.variant, self.work, self.walk = variant, work, walk
        self.tokens = arrays[0].shape[:-1].numel()
        strides = (1, walk.steps) if walk.batch_first else (walk.batch, 1)  # of time, and of rows
        reverse = sum(flag << d for d, flag in enumerate(walk.reverse))
        self.clock = (longest_row(walk), walk.batch, *strides, reverse)
        self.bounds = bounds_on(walk, variant.device)
        self.buffers = [aligned(x) for x in arrays]
        self.buffers += self.allocate_each(self.tokens, work.buffers[len(arrays) :])
        count = len(params) // variant.directions
        self.params = [
            [aligned(p) for p in params[d * count : (d + 1) * count]]
            for d in range(variant.directions)
        ]
        for own, i in itertools.product(self.params, variant.precise_params):
            own[i] = own[i].float()  # the directions' dtypes may differ, and a kernel takes one

    def tensors(
        self, arrays: Sequence[int], params: Sequence[int], rings: Sequence[Tensor] = ()
    ) -> list[Tensor]:
        """The given buffers (``rings`` are numbered last), then each direction's params."""
        buffers = [*self.buffers, *rings]
        return [buffers[i] for i in arrays] + [own[i] for own in self.params for i in params]

    def allocate(self, rows: int, buffer: Buffer) -> Tensor:
        variant = self.variant
        shape = (rows, buffer.stride(variant.directions))
        return torch.empty(shape, dtype=variant.dtype_of(buffer), device=variant.device)

    def allocate_each(self, rows: int, buffers: Sequence[Buffer]) -> list[Tensor]:
        """No task uses a buffer of no width, so any tensor can hold its place."""
        return [self.allocate(rows, b) if b.width else self.buffers[0] for b in buffers]

    def run(self, kernels: Sequence[Callable[[GpuCall], None] | None]) -> None:
        """Runs the tasks, given a kernel for each task, or None for one that torch is to run."""
        sums: dict[tuple[Span, int], Tensor] = {}  # two biases often have one gradient
        with without_autocast(self.buffers[0]):
            for task, kernel in zip(self.work.tasks, kernels, strict=True):
                if isinstance(task, LoopTask) and self.clock[0] < self.walk.steps:
                    self._zero_skipped_steps(task)
                if kernel is not None:
                    kernel(self)
                    continue
                for d in range(self.variant.directions):
                    if isinstance(task, ProductTask):
                        self._product(task, d)
                    elif isinstance(task, GradientTask):
                        self._gradient(task, d, sums)

    def _zero_skipped_steps(self, loop: LoopTask) -> None:
        """A loop zeroes the padding only in the steps that it takes."""
        taken, batch, time_stride, row_stride, _ = self.clock
        for array in {x.blocks[0].array for x in loop.effects if x.op == "store"}:
            x = self.buffers[array]
            width = x.shape[-1]
            shape = (self.walk.steps - taken, batch, width)
            strides = (time_stride * width, row_stride * width, 1)
            x.as_strided(shape, strides, x.storage_offset() + taken * strides[0]).zero_()

    def _matrix(self, span: Span, d: int, transposed: bool = False) -> Tensor:
        buffer, tensor = self.work.buffers[span.start.array], self.buffers[span.start.array]
        start = tensor.storage_offset() + span.start.column + d * buffer.width * (not buffer.shared)
        if transposed:
            return tensor.as_strided((span.width, self.tokens), (1, tensor.shape[-1]), start)
        return tensor.as_strided((self.tokens, span.width), (tensor.shape[-1], 1), start)

    def _product(self, task: ProductTask, d: int) -> None:
        result = self._matrix(task.result, d)
        for i, (span, block) in enumerate(task.terms):
            turned = block._replace(transposed=not block.transposed)
            weight = turned.matrix(self.params[d], span.width, task.result.width)
            if i:
                result.addmm_(self._matrix(span, d), weight)
            else:
                torch.mm(self._matrix(span, d), weight, out=result)

    def _gradient(self, task: GradientTask, d: int, sums: dict[tuple[Span, int], Tensor]) -> None:
        precise = self.variant.precise
        if task.right is None:
            if (task.left, d) not in sums:
                sums[task.left, d] = self._matrix(task.left, d).sum(0, dtype=precise)
            task.block.vector(self.params[d], task.left.width).add_(sums[task.left, d])
            return
        left, right = self._matrix(task.left, d, transposed=True), self._matrix(task.right, d)
        target = task.block.matrix(self.params[d], task.left.width, task.right.width)
        if left.dtype == precise:
            target.addmm_(left, right)
        elif left.is_cuda:  # only cuBLAS has results wider than operands
            target.add_(torch.mm(left, right, out_dtype=precise))
        else:
            target.addmm_(left.to(precise), right.to(precise))


def aligned(x: Tensor) -> Tensor:
    """Contiguous and aligned. A program's results already are, so they are never copied."""
    if x.is_contiguous() and x.data_ptr() % 16 == 0 and not x.is_neg():
        return x
    return x.clone(memory_format=torch.contiguous_format)


def longest_row(walk: Walk) -> int:
    """The steps of the longest row, if that is known without waiting for the device."""
    if walk.lengths is None or not walk.lengths.is_cpu:
        return walk.steps
    return min(max(1, *walk.lengths.tolist()), walk.steps)


def bounds_on(walk: Walk, device: torch.device) -> Tensor | None:
    """The lengths, or where each packed step starts, with no wait for the device."""
    values = walk.lengths
    if walk.batch_sizes is not None:
        values = torch.nn.functional.pad(walk.batch_sizes.cumsum(0), (1, 0))
    if values is None:
        return None
    if values.is_cpu and device.type == "cuda":
        if torch.cuda.is_current_stream_capturing():  # a CUDA graph must not point into host memory
            return torch.cat([torch.full((1,), n, device=device) for n in values.tolist()])
        values = values.pin_memory()
    return aligned(values.to(device, torch.int64, non_blocking=device.type == "cuda"))
