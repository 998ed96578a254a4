"""A training step's forward and backward as one CUDA graph.

The host takes several times longer to launch a step's kernels one by one than a fast GPU takes to run them.
"""

from __future__ import annotations

import atexit
import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from operator import attrgetter, methodcaller
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch import Tensor, nn

from wsseg.method.parts import is_replay_safe
from wsseg.models.spec import CUSTOM
from wsseg.models.timm_models import is_timm
from wsseg.nn import InPlaceABNSync
from wsseg.ops import backend_for
from wsseg.training.batches import Batch
from wsseg.training.gradients import delivering, loss_weight

if TYPE_CHECKING:
    from wsseg.training.module import WeakSegmenter

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def replay_of(step: Callable[[Batch], Batch], module: WeakSegmenter) -> ReplayedStep | None:
    """The form of `step` that suits the module's Trainer, if it can be recorded."""
    trainer = module.trainer
    is_wanted = module.cuda_graph and not torch.is_anomaly_enabled() and not module.feed.is_plain
    if not is_wanted or backend_for(module.device) != "cuda":
        return None
    if isinstance(trainer.strategy, SingleDeviceStrategy):
        is_plain = trainer.accumulate_grad_batches == 1 and trainer.scaler is None
        return (ReplayedStep if is_plain else DeliveredStep)(step, module)
    is_ddp = type(trainer.strategy) is DDPStrategy  # Its subclasses may shard the weights.
    return DeliveredStep(step, module) if is_ddp and _can_record_messages(module) else None


def _can_record_messages(module: WeakSegmenter) -> bool:
    """Norm layers may pool their statistics within the step. Only NCCL does so without the host."""
    pools = any(isinstance(layer, InPlaceABNSync | nn.SyncBatchNorm) for layer in module.modules())
    return not pools or "nccl" in dist.get_backend()


class Watch:
    """Tells whether anything has changed in Python that a recording of the module's step would not follow."""

    def __init__(self, module: WeakSegmenter) -> None:
        self._module = module
        self._take_stock()

    def has_changed(self) -> bool:
        changed = self._state() != self._seen
        if changed:
            self._take_stock()
        return changed

    def _take_stock(self) -> None:
        module = self._module
        # Without the module itself, whose forward is no part of a step, and which DDP patches.
        self._layers, self._parameters = list(module.modules())[1:], list(module.parameters())
        self._hooks = [vars(layer).get(name) for layer in self._layers for name in _HOOKS]
        parts = [module.seeds, *module.refiners, *module.losses.values(), *module.extra_losses.values()]
        self._tunable = [layer for part in (*parts, module.switch) for layer in part.modules()]
        self._seen = self._state()
        name, backbone = module.network.spec["name"], module.network.backbone
        is_foreign = name == CUSTOM or is_timm(name)
        self.is_safe = (
            all(map(is_replay_safe, [module, *parts]))
            and (not is_foreign or any(map(is_replay_safe, [backbone, *backbone.children()])))
            and not any(self._users_code())
            and not any(parameter._backward_hooks for parameter in self._parameters)
        )

    def _users_code(self) -> tuple[bool, bool]:
        """Whether any layer has a hook, and whether any has a forward of its own."""
        return any(self._hooks), any("forward" in own for own in map(vars, self._layers))

    def _state(self) -> list[Any]:
        """Each step waits for this, so it leaves the loops over hundreds of layers to C."""
        module = self._module
        children = map(methodcaller("values"), map(attrgetter("_modules"), self._layers))
        return [
            module.method,
            (module.training, *module._modules.values()),
            sum(change <= module.global_step for change in module.schedule.changes),
            [*map(attrgetter("training"), self._layers), *chain.from_iterable(children), self._users_code()],
            [*map(attrgetter("requires_grad"), self._parameters)],
            any(map(attrgetter("_backward_hooks"), self._parameters)),
            [value for layer in self._tunable for value in vars(layer).values() if _is_setting(value)],
        ]


def _is_setting(value: object) -> bool:
    return isinstance(value, int | float | str | None)


class ReplayedStep:
    """Runs `step` as it is once, which builds what a recording must not. Then records it, and replays that.

    `step` gives named tensors, "loss" among them. While the module stays as it is, the step must launch the
    same kernels for any inputs of the same shapes, and keep all its state on the GPU, changing it in place.
    """

    replaces_backward = True

    def __init__(self, step: Callable[[Batch], Batch], module: WeakSegmenter) -> None:
        self._step, self._module, self._watch = step, module, Watch(module)
        self._stream = torch.cuda.Stream()
        self._forget()

    def fits(self) -> bool:
        """Whether this step may be replayed. After any change, it is recorded anew."""
        if self._watch.has_changed():
            self._forget()
        return self._watch.is_safe

    def _forget(self) -> None:
        self._parameters = list(self._module.parameters())
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: Batch = {}
        self._outputs: Batch = {}
        self._gradients: list[Tensor | None] = []

    def __call__(self, inputs: Batch) -> Batch:
        """The step's outputs, which the next call overwrites."""
        if not self._inputs:
            self._inputs = {name: value.clone() for name, value in inputs.items()}
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                self._run()
            torch.cuda.current_stream().wait_stream(self._stream)
            return self._outputs
        for name, value in inputs.items():
            self._inputs[name].copy_(value)
        if self._graph is None:
            self._graph = torch.cuda.CUDAGraph()
            # Relaxed, because the loader's thread goes on pinning memory.
            with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="relaxed"):
                self._run()
        self._graph.replay()
        return self._outputs

    def hand_over_gradients(self) -> None:
        """In place of backward, which the last call has done already."""
        for parameter, gradient in zip(self._parameters, self._gradients, strict=True):
            parameter.grad = gradient

    def _run(self) -> None:
        self._gradients = []
        for parameter in self._parameters:
            parameter.grad = None
        outputs = self._step(self._inputs)
        with torch.autocast("cuda", enabled=False):
            outputs["loss"].backward()
        self._outputs = {name: value.detach() for name, value in outputs.items()}
        self._gradients = [parameter.grad for parameter in self._parameters]


class DeliveredStep(ReplayedStep):
    """For a Trainer that scales the loss, adds up gradients, or shares them between ranks.

    The recorded backward leaves the parameters alone. The Trainer's own backward then delivers its gradients
    to them, so that the scaler and DDP's hooks see an ordinary step.
    """

    replaces_backward = False

    def __init__(self, step: Callable[[Batch], Batch], module: WeakSegmenter) -> None:
        super().__init__(step, module)
        # After an error, too: NCCL does not shut down while a graph holds its calls.
        forget = weakref.WeakMethod(self._forget)
        atexit.register(lambda: (method := forget()) and method())

    def _forget(self) -> None:
        super()._forget()
        # DDP ties each parameter's place in autograd to the default stream, which a recording must not touch.
        self._twins = {each: nn.Parameter(each.detach()) for each in self._parameters if each.requires_grad}

    def __call__(self, inputs: Batch) -> Batch:
        weight = loss_weight(self._module.trainer)  # Without it, half precision would lose small gradients.
        outputs = super().__call__(inputs | {"loss_weight": weight})
        return outputs | {"loss": delivering(outputs["loss"], weight, self._gradients, list(self._twins))}

    def _run(self) -> None:
        self._gradients = []
        with _replaced(self._module, self._twins):
            outputs = self._step(self._inputs)
            twins, weight = list(self._twins.values()), self._inputs["loss_weight"]
            with torch.autocast(weight.device.type, enabled=False):
                self._gradients = list(torch.autograd.grad(outputs["loss"], twins, weight, allow_unused=True))
        self._outputs = {name: value.detach() for name, value in outputs.items()}


@contextlib.contextmanager
def _replaced(module: nn.Module, twins: Mapping[Any, nn.Parameter]) -> Iterator[None]:
    """For a while, `module` holds these twins in place of its parameters."""
    layers = [(layer._parameters, dict(layer._parameters)) for layer in module.modules()]
    try:
        for held, own in layers:
            held.update({name: twins.get(each, each) for name, each in own.items()})
        yield
    finally:
        for held, own in layers:
            held.update(own)
