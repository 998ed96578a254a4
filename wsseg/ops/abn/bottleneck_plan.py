"""A bottleneck's checks, sizes and launches, worked out once for a shape of input."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from wsseg.ops.abn.common import STATS_ROWS, Norm, address
from wsseg.ops.abn.convolutions import PLAIN, Stage, blas_function
from wsseg.ops.abn.cuda import plan_launches
from wsseg.ops.kernels.backend import DTYPE_CODES
from wsseg.ops.kernels.graphs import Launch, Replays

_ROWS = torch.channels_last
_FLOAT32 = DTYPE_CODES[torch.float32]
_ALIGNMENT = 256
# Above 1 MiB, torch allocates from a pool that small, long-lived tensors do not stir, so addresses repeat.
_LEAST_BYTES = 2**20 + _ALIGNMENT
WORKSPACE_BYTES = 2**24  # cuBLAS's. torch may free its own while a recording still points there.
_SCRATCH_BYTES = 2**20  # at its end, for a folded product
_LEAST_PIXELS_TO_FOLD, _LARGEST_FOLDED_WEIGHT = 2**16, 2**15


def _offsets(byte_counts: Sequence[int]) -> list[int]:
    """Where each part of a buffer starts, and then the buffer's size."""
    padded = (-(-count // _ALIGNMENT) * _ALIGNMENT for count in byte_counts)
    *starts, end = itertools.accumulate(padded, initial=0)
    return [*starts, max(end, _LEAST_BYTES)]


def _fold(pixels: int, inputs: int, outputs: int) -> int:
    """How many pixels share a row in the product for a 1x1 weight's gradient."""
    pays = pixels >= _LEAST_PIXELS_TO_FOLD and inputs * outputs <= _LARGEST_FOLDED_WEIGHT
    return 2 if pays and pixels % 2 == 0 else 1


class _BoundNorm:
    """One ABN's launches on one shape. The offsets lead into the block's `state` and `grads`."""

    stats: int
    partials: int
    grad_weight: int
    grad_bias: int

    def __init__(self, norm: Norm, shape: torch.Size, x: Tensor) -> None:
        self.plan = plan_launches(shape, False, x.dtype, x.get_device(), False)
        self.leading = self.plan.leading[1:]
        self.activation, self.training = tuple(norm.activation), norm.training
        weight, bias, mean, variance, batches = map(address, norm[:5])
        self.layer = (weight, bias, False, False, mean, variance, False, batches)
        self.settings = (norm.training, norm.momentum or 0.0, norm.eps, False)

    # fmt: off
    def forward(self, state: int, x: int, out: int, residual: int = 0) -> Launch:
        return (
            "abn_forward", *self.leading, x, residual, out, *self.activation,
            state + self.stats, state + self.partials, 0, 0, *self.layer, *self.settings,
        )

    def rebuild(self, state: int, x: int, out: int) -> Launch:
        return "abn_apply", *self.leading, x, 0, out, *self.activation, state + self.stats

    def backward(
        self, state: int, grads: int, grad: int, x: int, grad_x: int, out: int = 0, grad_residual: int = 0
    ) -> Launch:
        return (
            "abn_backward", *self.leading, grad, x, out, *self.activation, False, self.training,
            state + self.stats, state + self.partials, grads + self.grad_weight, grads + self.grad_bias,
            grad_residual, grad_x, True,
        )
    # fmt: on


class BottleneckPlan:
    """Holds the addresses of the block's tensors: it is good only while those and the settings stay.

    cuDNN's 3x3 convolution cuts forward and backward into two series of launches each, which take addresses.
    `first`, `middle` and `last` are the convolutions' outputs, and `activated` that of an inner ABN.
    `state` holds the cast weights, the ABNs' stats and room for partial sums. `grads` holds the gradients
    of the ABNs' parameters and of the 1x1 weights. A shortcut, if there is one, reads `sampled`, which is the
    input at its stride.
    """

    def __init__(self, x: Tensor, stages: Sequence[Stage], shapes: Sequence[torch.Size]) -> None:
        self.device, self.dtype = x.get_device(), DTYPE_CODES[x.dtype]
        self.replays = Replays(self.device)
        self.middle_geometry = stages[1].geometry
        self.shortcut_stride = tuple(stages[3].geometry.stride) if len(stages) > 3 else ()
        self.norms = [_BoundNorm(stage.norm, shape, x) for stage, shape in zip(stages, shapes, strict=True)]
        self.inner, self.outer = (
            (shape, torch.empty(shape, device="meta", memory_format=_ROWS).stride())
            for shape in (shapes[0], shapes[2])
        )
        weights, widths = [stage.weight for stage in stages], [shape[1] for shape in shapes]
        # The pixels, inputs and outputs of the 1x1 convolutions.
        pointwise = (0, *range(2, len(stages)))
        self._products = {
            i: (shapes[i].numel() // widths[i], weights[i].shape[1], widths[i]) for i in pointwise
        }
        self._sources = [(weight.data_ptr(), weight.numel()) for weight in weights]
        self._lay_out_state(weights, widths)
        self._lay_out_grads(weights, widths)

    def _lay_out_state(self, weights: Sequence[Tensor], widths: Sequence[int]) -> None:
        casts, stats = [2 * each.numel() for each in weights], [4 * STATS_ROWS * width for width in widths]
        *starts, partials, size = _offsets([*casts, *stats, max(norm.plan.partials for norm in self.norms)])
        self.state_size, self._casts = size // 2, starts[: len(weights)]
        self.middle_weight = weights[1].shape, weights[1].stride(), self._casts[1] // 2
        for norm, start in zip(self.norms, starts[len(weights) :], strict=True):
            norm.stats, norm.partials = start, partials

    def _lay_out_grads(self, weights: Sequence[Tensor], widths: Sequence[int]) -> None:
        sizes = [width for width in widths for _ in ("weight", "bias")]
        _, *starts, size = _offsets([4 * sum(sizes), *(weights[index].nbytes for index in self._products)])
        self.grads_size, self.grad_splits = size // 4, [*sizes, size // 4 - sum(sizes)]
        self._grad_weights = dict(zip(self._products, starts, strict=True))
        self.grad_views = [
            (weights[index].shape, weights[index].stride(), start // 4)
            for index, start in self._grad_weights.items()
        ]
        for index, norm in enumerate(self.norms):
            norm.grad_weight, norm.grad_bias = 4 * sum(sizes[: 2 * index]), 4 * sum(sizes[: 2 * index + 1])

    def forward_head(
        self, state: int, workspace: int, x: int, first: int, activated: int
    ) -> Iterator[Launch]:
        casts = [(*source, state + start) for source, start in zip(self._sources, self._casts, strict=True)]
        yield "cast_weights", self.dtype, *itertools.chain(*casts), *(0, 0, 0) * (4 - len(casts))
        bind, blas = self._blas(workspace)
        yield bind
        yield self._pointwise(blas, 0, state, x, first)
        yield self.norms[0].forward(state, first, activated)

    def forward_shortcut(
        self, state: int, workspace: int, sampled: int, shortcut: int, residual: int
    ) -> Iterator[Launch]:
        bind, blas = self._blas(workspace)
        yield bind
        yield self._pointwise(blas, 3, state, sampled, shortcut)
        yield self.norms[3].forward(state, shortcut, residual)

    def forward_tail(
        self, state: int, workspace: int, middle: int, activated: int, last: int, residual: int, out: int
    ) -> Iterator[Launch]:
        bind, blas = self._blas(workspace)
        yield bind
        yield self.norms[1].forward(state, middle, activated)
        yield self._pointwise(blas, 2, state, activated, last)
        yield self.norms[2].forward(state, last, out, residual)

    # fmt: off
    def backward_tail(
        self, state: int, grads: int, workspace: int, recompute: int, x: int, first: int, middle: int,
        last: int, out: int, grad: int, activated: int, grad_middle: int, grad_last: int, grad_residual: int,
    ) -> Iterator[Launch]:
        """Leaves `activated` as the middle convolution had it. With `recompute`, fills `first` and `last`."""
        bind, blas = self._blas(workspace)
        yield bind
        yield self.norms[1].rebuild(state, middle, activated)
        if recompute:
            yield self._pointwise(blas, 2, state, activated, last)
        yield self.norms[2].backward(state, grads, grad, last, grad_last, out, grad_residual)
        buffers = state, grads, workspace
        yield from self._pointwise_backward(blas, 2, buffers, grad_last, activated, grad_middle, add=False)
        yield self.norms[1].backward(state, grads, grad_middle, middle, grad_middle)
        if recompute:
            yield self._pointwise(blas, 0, state, x, first)
        yield self.norms[0].rebuild(state, first, activated)

    def backward_shortcut(
        self, state: int, grads: int, workspace: int, recompute: int, sampled: int, shortcut: int, grad: int,
        grad_sampled: int,
    ) -> Iterator[Launch]:
        """Overwrites `grad`. With `recompute`, fills `shortcut`."""
        bind, blas = self._blas(workspace)
        yield bind
        if recompute:
            yield self._pointwise(blas, 3, state, sampled, shortcut)
        yield self.norms[3].backward(state, grads, grad, shortcut, grad)
        buffers = state, grads, workspace
        yield from self._pointwise_backward(blas, 3, buffers, grad, sampled, grad_sampled, add=False)

    def backward_head(
        self, state: int, grads: int, workspace: int, add: int, x: int, first: int, grad_activated: int,
        grad_x: int,
    ) -> Iterator[Launch]:
        """Fills `grad_x`, or with `add` adds to it."""
        bind, blas = self._blas(workspace)
        yield bind
        yield self.norms[0].backward(state, grads, grad_activated, first, grad_activated)
        buffers = state, grads, workspace
        yield from self._pointwise_backward(blas, 0, buffers, grad_activated, x, grad_x, bool(add))

    def _pointwise(self, blas: Launch, index: int, state: int, x: int, out: int) -> Launch:
        return "pointwise_forward", *blas, *self._products[index], x, state + self._casts[index], out

    def _pointwise_backward(
        self, blas: Launch, index: int, buffers: Sequence[int], grad: int, x: int, grad_x: int, add: bool
    ) -> Iterator[Launch]:
        (state, grads, workspace), product = buffers, self._products[index]
        grad_weight, fold = grads + self._grad_weights[index], _fold(*product)
        if fold > 1:
            scratch = workspace + WORKSPACE_BYTES - _SCRATCH_BYTES
            yield "folded_weight_gradient", *blas, *product, grad, x, fold, scratch, grad_weight
        yield (
            "pointwise_backward", *blas, *product, grad, x, state + self._casts[index],
            grad_x, add, 0 if fold > 1 else grad_weight, _FLOAT32,
        )
    # fmt: on

    def _blas(self, workspace: int) -> tuple[Launch, Launch]:
        """The launch that points this thread's cuBLAS handle at the stream, and the products' arguments."""
        handle = torch._C._cuda_getCurrentBlasHandle()
        setters = map(blas_function, ("cublasSetStream_v2", "cublasSetWorkspace_v2"))
        bind = ("bind_blas", *setters, handle, workspace, WORKSPACE_BYTES - _SCRATCH_BYTES)
        return bind, (blas_function("cublasGemmEx"), handle, self.dtype)


def plan_bottleneck(x: Tensor, stages: Sequence[Stage]) -> BottleneckPlan | None:
    """A plan for three stages and perhaps a shortcut, or None where `block` must run or refuse them."""
    inner = _output_shape(x.shape, stages[0])
    middle = _output_shape(inner, stages[1])
    outer = _output_shape(middle, stages[2])
    shortcut = [_output_shape(x.shape, stage) for stage in stages[3:]]
    shapes = [inner, middle, outer, *shortcut]
    fits = (
        all(stage.is_pointwise for stage in (stages[0], *stages[2:]))
        and stages[0].geometry == stages[2].geometry == PLAIN
        and (stages[0].weight.shape[1], stages[2].weight.shape[1]) == (x.shape[1], middle[1])
        and all(stage.geometry._replace(stride=(1, 1)) == PLAIN for stage in stages[3:])
        and all(stage.weight.shape[1] == x.shape[1] for stage in stages[3:])
        and (shortcut[0] if shortcut else x.shape) == outer
        and middle.numel() <= inner.numel() < 2**31  # the second activation takes the first one's memory
        and all(_is_usual(stage, shape, x) for stage, shape in zip(stages, shapes, strict=True))
    )
    return BottleneckPlan(x, stages, shapes) if fits else None


def _output_shape(shape: torch.Size, stage: Stage) -> torch.Size:
    stride, padding, dilation = stage.geometry[:3]
    sides = zip(shape[2:], stage.weight.shape[2:], stride, padding, dilation, strict=True)
    sizes = [
        (size + 2 * pad - rate * (kernel - 1) - 1) // step + 1 for size, kernel, step, pad, rate in sides
    ]
    return torch.Size((shape[0], stage.weight.shape[0], *sizes))


def _is_usual(stage: Stage, shape: torch.Size, x: Tensor) -> bool:
    norm, weight = stage.norm, stage.weight
    vector = (torch.float32, shape[1:2], x.device, True)
    return (
        min(shape) > 0
        and shape[1] % 8 == 0
        and shape[2] * shape[3] > 1
        and (weight.dtype, weight.device, weight.requires_grad) == (torch.float32, x.device, True)
        and (weight.is_contiguous() or weight.is_contiguous(memory_format=_ROWS))
        and norm.momentum is not None
        and all(
            each is not None and (each.dtype, each.shape, each.device, each.is_contiguous()) == vector
            for each in norm[:4]
        )
    )
