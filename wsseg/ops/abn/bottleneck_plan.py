"""A bottleneck's checks, sizes and launches, worked out once for a shape of input."""

import itertools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from wsseg.ops.abn.common import STATS_ROWS, WIDEST, Norm, address
from wsseg.ops.abn.convolutions import PLAIN, Stage, blas_function
from wsseg.ops.abn.cuda import plan_launches
from wsseg.ops.abn.rebuild import convolution_backward, without_autocast
from wsseg.ops.kernels.backend import DTYPE_CODES, launch_raw
from wsseg.ops.kernels.graphs import Replays, cudnn_choices

_Name = str | tuple[str, int]  # with a stage

_ROWS = torch.channels_last
_FLOAT32 = DTYPE_CODES[torch.float32]
_INPUT_AND_WEIGHT = (True, True, False)
_ALIGNMENT = 256
# Above 1 MiB, torch allocates from a pool that small, long-lived tensors do not stir, so addresses repeat.
_LEAST_BYTES = 2**20 + _ALIGNMENT
# cuBLAS's, since torch may free its own while a recording still points there; and a folded product's.
_WORKSPACES: dict[_Name, int] = {"blas": 15 * 2**20, "folded": 2**20}
_LEAST_PIXELS_TO_FOLD, _LARGEST_FOLDED_WEIGHT = 2**16, 2**15
# What cuDNN allocates in a recording stays reserved, so a large block's backward calls it between two.
_MOST_RECORDED_GRADIENT = 2**24  # bytes
_FIRST, _MIDDLE, _LAST, _SHORTCUT = range(4)  # the stages


class _Layout:
    """Named parts of one buffer, from their sizes in bytes."""

    def __init__(self, sizes: Mapping[_Name, int]) -> None:
        padded = (-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes.values())
        *starts, end = itertools.accumulate(padded, initial=0)
        self.starts, self.size = dict(zip(sizes, starts, strict=True)), max(end, _LEAST_BYTES)

    def addresses(self, buffer: Tensor) -> dict[_Name, int]:
        return {name: buffer.data_ptr() + start for name, start in self.starts.items()}

    def view(self, buffer: Tensor, name: _Name, like: Tensor) -> Tensor:
        part = buffer.view(torch.uint8)[self.starts[name] :]
        return part.view(like.dtype).as_strided(like.shape, like.stride())


class _BoundNorm:
    """One ABN's launches on one shape. `at` holds the addresses of the block's parts."""

    def __init__(self, norm: Norm, stage: int, shape: torch.Size, x: Tensor) -> None:
        self.plan, self._stage = plan_launches(shape, False, x.dtype, x.get_device(), False), stage
        self._activation, self._training = tuple(norm.activation), norm.training
        weight, bias, mean, variance, batches = map(address, norm[:5])
        self._layer = (weight, bias, False, False, mean, variance, False, batches)
        self._settings = (norm.training, norm.momentum or 0.0, norm.eps, False)

    # fmt: off
    def forward(self, at: Mapping[_Name, int], x: int, out: int, residual: int = 0) -> None:
        launch_raw(
            "abn_forward", *self.plan.leading, x, residual, out, *self._activation,
            at["stats", self._stage], at["partials"], 0, 0, *self._layer, *self._settings,
        )

    def rebuild(self, at: Mapping[_Name, int], x: int, out: int) -> None:
        launch_raw("abn_apply", *self.plan.leading, x, 0, out, *self._activation, at["stats", self._stage])

    def backward(
        self, at: Mapping[_Name, int], grad: int, x: int, grad_x: int, out: int = 0, grad_residual: int = 0
    ) -> None:
        launch_raw(
            "abn_backward", *self.plan.leading, grad, x, out, *self._activation, False, self._training,
            at["stats", self._stage], at["partials"], at["grad_scale", self._stage],
            at["grad_bias", self._stage], grad_residual, grad_x, True,
        )
    # fmt: on


class BottleneckPlan:
    """Holds the addresses of the block's tensors: it is good only while those and the settings stay.

    `state` lasts from forward to backward: the cast weights, the ABNs' stats, and the convolutions' outputs
    ("convolved") that are not computed again. `grads` holds the parameters' gradients. In a pass's scratch,
    "activated" is the output of an inner ABN, and "sampled" the input at the stride of a shortcut. The 1x1
    convolutions' outputs are computed again in "spare", one after another.
    """

    def __init__(
        self, x: Tensor, stages: Sequence[Stage], shapes: Sequence[torch.Size], recompute: bool
    ) -> None:
        self.device, self._dtype, self._recompute = x.get_device(), DTYPE_CODES[x.dtype], recompute
        self._replays, self._geometry = Replays(self.device), stages[_MIDDLE].geometry
        self._norms = [_BoundNorm(stage.norm, i, shapes[i], x) for i, stage in enumerate(stages)]
        self._has_shortcut = len(stages) > _SHORTCUT
        self._stride = tuple(stages[_SHORTCUT].geometry.stride) if self._has_shortcut else (1, 1)
        self._is_strided = self._stride != (1, 1)
        weights = [stage.weight for stage in stages]
        self._sources = [(weight.data_ptr(), weight.numel()) for weight in weights]
        # The pixels, inputs and outputs of the 1x1 convolutions.
        self._products = [
            (shape.numel() // shape[1], weight.shape[1], shape[1])
            for shape, weight in zip(shapes, weights, strict=True)
        ]

        def like(shape: Sequence[int]) -> Tensor:
            return torch.empty(shape, dtype=x.dtype, device="meta", memory_format=_ROWS)

        self._convolved, self._sampled = [*map(like, shapes)], like(self._under_shortcut(like(x.shape)).shape)
        self._middle_weight = torch.empty_like(weights[_MIDDLE], dtype=x.dtype, device="meta")
        self._middle_grad = self._middle_weight.float()
        self.outer = shapes[_LAST], self._convolved[_LAST].stride()
        self._lay_out(weights)

    def _lay_out(self, weights: Sequence[Tensor]) -> None:
        state: dict[_Name, int] = {}
        grads: dict[_Name, int] = {}
        views = []
        for stage, (weight, convolved) in enumerate(zip(weights, self._convolved, strict=True)):
            state["cast", stage], state["stats", stage] = weight.nbytes // 2, 4 * STATS_ROWS * len(weight)
            if stage == _MIDDLE or not self._recompute:
                state["convolved", stage] = convolved.nbytes
            grads["grad_weight", stage] = weight.nbytes
            grads["grad_scale", stage] = grads["grad_bias", stage] = 4 * len(weight)
            views += [(weight.shape, weight.stride()), *[(weight.shape[:1], (1,))] * 2]
        self.state, self.grads = _Layout(state), _Layout(grads)
        self.grad_views = [
            (*view, at // 4) for view, at in zip(views, self.grads.starts.values(), strict=True)
        ]

        inner, middle, outer = (each.nbytes for each in self._convolved[:_SHORTCUT])
        sampled = self._sampled.nbytes * self._is_strided
        partials = max(norm.plan.partials for norm in self._norms)
        scratch: dict[_Name, int] = {"partials": partials, "activated": inner, "sampled": sampled}
        scratch |= {**_WORKSPACES, "residual": outer * self._has_shortcut}
        self.forward_scratch = _Layout(scratch)
        scratch |= {"grad_middle": middle, "grad_sampled": sampled}
        self.backward_scratch = _Layout(scratch | {"spare": max(outer, inner)})

    def forward(self, state: Tensor, scratch: Tensor, x: Tensor, out: Tensor) -> None:
        self._replays.run(self._forward, state, scratch, x, out)

    def _forward(self, blas: int, state: Tensor, scratch: Tensor, x: Tensor, out: Tensor) -> None:
        layout, norms, source, result = self.forward_scratch, self._norms, x.data_ptr(), out.data_ptr()
        at = self._bind(blas, self.state.addresses(state) | layout.addresses(scratch))
        casts = [(*weight, at["cast", stage]) for stage, weight in enumerate(self._sources)]
        casts += [(0, 0, 0)] * (not self._has_shortcut)
        launch_raw("cast_weights", self.device, self._dtype, *itertools.chain(*casts))

        def pointwise(stage: int, x: int, out: int, residual: int = 0) -> None:
            convolved = at.get(("convolved", stage), out)
            self._product(at, stage, x, convolved)
            norms[stage].forward(at, convolved, out, residual)

        pointwise(_FIRST, source, at["activated"])
        stride, padding, dilation, *_, groups = self._geometry
        torch.cudnn_convolution(
            *self._middle_inputs(state, layout, scratch), padding, stride, dilation, groups, *cudnn_choices(),
            False, out=self.state.view(state, ("convolved", _MIDDLE), self._convolved[_MIDDLE]),
        )  # fmt: skip
        if self._has_shortcut:
            pointwise(_SHORTCUT, self._sample(x, layout, scratch), at["residual"])
        norms[_MIDDLE].forward(at, at["convolved", _MIDDLE], at["activated"])
        pointwise(_LAST, at["activated"], result, at["residual"] if self._has_shortcut else source)

    def backward(
        self,
        state: Tensor,
        scratch: Tensor,
        x: Tensor,
        out: Tensor,
        grad: Tensor,
        grads: Tensor,
        grad_x: Tensor,
    ) -> None:
        buffers = state, scratch, x, grads, grad_x
        if self._convolved[_FIRST].nbytes <= _MOST_RECORDED_GRADIENT:
            return self._replays.run(self._whole_backward, *buffers, out, grad)
        self._replays.run(self._backward_to_middle, *buffers, out, grad)
        self._replays.run(self._backward_from_middle, *buffers, self._middle_backward(state, scratch, grads))

    def _whole_backward(
        self,
        blas: int,
        state: Tensor,
        scratch: Tensor,
        x: Tensor,
        grads: Tensor,
        grad_x: Tensor,
        *ends: Tensor,
    ) -> None:
        self._backward_to_middle(blas, state, scratch, x, grads, grad_x, *ends)
        grad_first = self._middle_backward(state, scratch, grads)
        self._backward_from_middle(blas, state, scratch, x, grads, grad_x, grad_first)

    def _backward_to_middle(
        self, blas: int, state: Tensor, scratch: Tensor, x: Tensor, grads: Tensor, grad_x: Tensor,
        out: Tensor, grad: Tensor,
    ) -> None:  # fmt: skip
        at, norms = self._bind_backward(blas, state, scratch, grads), self._norms
        activated, spare, grad_middle = at["activated"], at["spare"], at["grad_middle"]
        grad_residual = at["residual"] if self._has_shortcut else grad_x.data_ptr()

        def convolved(stage: int, x: int) -> int:
            if self._recompute:
                self._product(at, stage, x, spare)
            return at.get(("convolved", stage), spare)

        norms[_MIDDLE].rebuild(at, at["convolved", _MIDDLE], activated)
        last = convolved(_LAST, activated)
        norms[_LAST].backward(at, grad.data_ptr(), last, spare, out.data_ptr(), grad_residual)
        self._product_backward(at, _LAST, spare, activated, grad_middle)
        norms[_MIDDLE].backward(at, grad_middle, at["convolved", _MIDDLE], grad_middle)
        if self._has_shortcut:
            sampled = self._sample(x, self.backward_scratch, scratch)
            norms[_SHORTCUT].backward(at, grad_residual, convolved(_SHORTCUT, sampled), grad_residual)
            grad_sampled = at["grad_sampled"] if self._is_strided else grad_x.data_ptr()
            self._product_backward(at, _SHORTCUT, grad_residual, sampled, grad_sampled)
        norms[_FIRST].rebuild(at, convolved(_FIRST, x.data_ptr()), activated)

    def _middle_backward(self, state: Tensor, scratch: Tensor, grads: Tensor) -> Tensor:
        """The gradient of the first stage's output, in memory that cuDNN's wrapper allocates."""
        layout = self.backward_scratch
        with without_autocast(state):
            grad_activated, grad_weight, _ = convolution_backward(
                layout.view(scratch, "grad_middle", self._convolved[_MIDDLE]),
                *self._middle_inputs(state, layout, scratch), None, *self._geometry, _INPUT_AND_WEIGHT,
            )  # fmt: skip
        self.grads.view(grads, ("grad_weight", _MIDDLE), self._middle_grad).copy_(grad_weight)
        return grad_activated.contiguous(memory_format=_ROWS)

    def _backward_from_middle(
        self,
        blas: int,
        state: Tensor,
        scratch: Tensor,
        x: Tensor,
        grads: Tensor,
        grad_x: Tensor,
        grad: Tensor,
    ) -> None:
        at, grad_first = self._bind_backward(blas, state, scratch, grads), grad.data_ptr()
        self._norms[_FIRST].backward(at, grad_first, at.get(("convolved", _FIRST), at["spare"]), grad_first)
        self._product_backward(at, _FIRST, grad_first, x.data_ptr(), grad_x.data_ptr(), not self._is_strided)
        if self._is_strided:
            grad_sampled = self.backward_scratch.view(scratch, "grad_sampled", self._sampled)
            self._under_shortcut(grad_x).add_(grad_sampled)

    def _bind_backward(self, blas: int, state: Tensor, scratch: Tensor, grads: Tensor) -> dict[_Name, int]:
        at = self.state.addresses(state) | self.backward_scratch.addresses(scratch)
        return self._bind(blas, at | self.grads.addresses(grads))

    def _middle_inputs(self, state: Tensor, layout: _Layout, scratch: Tensor) -> tuple[Tensor, Tensor]:
        weight = self.state.view(state, ("cast", _MIDDLE), self._middle_weight)
        return layout.view(scratch, "activated", self._convolved[_FIRST]), weight

    def _sample(self, x: Tensor, layout: _Layout, scratch: Tensor) -> int:
        if not self._is_strided:
            return x.data_ptr()
        sampled = _in_wide_values(layout.view(scratch, "sampled", self._sampled))
        return sampled.copy_(self._under_shortcut(_in_wide_values(x))).data_ptr()

    def _under_shortcut(self, x: Tensor) -> Tensor:
        down, across = self._stride
        return x[:, :, ::down, ::across]

    def _bind(self, blas: int, at: dict[_Name, int]) -> dict[_Name, int]:
        """Points cuBLAS's handle at the current stream, and adds it to the addresses."""
        setters = map(blas_function, ("cublasSetStream_v2", "cublasSetWorkspace_v2"))
        launch_raw("bind_blas", self.device, *setters, blas, at["blas"], _WORKSPACES["blas"])
        return at | {"handle": blas}

    def _leading(self, at: Mapping[_Name, int], stage: int) -> tuple[int, ...]:
        return self.device, blas_function("cublasGemmEx"), at["handle"], self._dtype, *self._products[stage]

    def _product(self, at: Mapping[_Name, int], stage: int, x: int, out: int) -> None:
        launch_raw("pointwise_forward", *self._leading(at, stage), x, at["cast", stage], out)

    def _product_backward(
        self, at: Mapping[_Name, int], stage: int, grad: int, x: int, grad_x: int, add: bool = False
    ) -> None:
        leading, grad_weight = self._leading(at, stage), at["grad_weight", stage]
        pixels, inputs, outputs = self._products[stage]
        if pixels >= _LEAST_PIXELS_TO_FOLD and pixels % 2 == 0 and inputs * outputs <= _LARGEST_FOLDED_WEIGHT:
            launch_raw("folded_weight_gradient", *leading, grad, x, 2, at["folded"], grad_weight)
            grad_weight = 0
        launch_raw(
            "pointwise_backward", *leading, grad, x, at["cast", stage], grad_x, add, grad_weight, _FLOAT32
        )


def plan_bottleneck(x: Tensor, stages: Sequence[Stage], recompute: bool) -> BottleneckPlan | None:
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
        and all(stage.weight.shape[1] == x.shape[1] and x.shape[1] % 8 == 0 for stage in stages[3:])
        and (shortcut[0] if shortcut else x.shape) == outer
        and middle.numel() <= inner.numel() < 2**31  # the second activation takes the first one's memory
        and all(_is_usual(stage, shape, x) for stage, shape in zip(stages, shapes, strict=True))
    )
    return BottleneckPlan(x, stages, shapes, recompute) if fits else None


def _in_wide_values(x: Tensor) -> Tensor:
    """Dense channels_last (N, C, H, W) -> the same memory as (N, C / 8, H, W)."""
    samples, _, height, width = x.shape
    return x.permute(0, 2, 3, 1).view(-1).view(WIDEST).view(samples, height, width, -1).permute(0, 3, 1, 2)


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
