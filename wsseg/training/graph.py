"""A training step's forward and backward as one CUDA graph.

The host takes several times longer to launch a step's kernels one by one than a fast GPU takes to run them.
"""

import atexit
import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from operator import attrgetter, methodcaller
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch import Tensor, nn

from wsseg.method.protocols import is_replay_safe
from wsseg.nn import InPlaceABNSync
from wsseg.ops import backend_for
from wsseg.ops.recording import Recorder
from wsseg.training.batches import Batch
from wsseg.training.gradients import delivering, loss_weight

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class Watch:
    """Tells whether anything has changed in Python that a recording of the module's step would not follow.

    Args:
        parts: Gives the modules that a step calls, and that must each promise to be safe to replay.
        phase: Gives a value that changes whenever the step is to do other work.
    """

    def __init__(
        self, module: nn.Module, parts: Callable[[], Sequence[nn.Module]], phase: Callable[[], object]
    ) -> None:
        self._module, self._parts, self._phase = module, parts, phase
        self._take_stock()

    def has_changed(self) -> bool:
        changed = self._state() != self._seen
        if changed:
            self._take_stock()
        return changed

    def _take_stock(self) -> None:
        module, parts = self._module, self._parts()
        # Without the module itself, whose forward is no part of a step, and which DDP patches.
        self._layers, self._parameters = list(module.modules())[1:], list(module.parameters())
        self._hooks = [vars(layer).get(name) for layer in self._layers for name in _HOOKS]
        self._tunable = [vars(part) for part in parts]
        self._seen = self._state()
        self.is_safe = (
            all(map(is_replay_safe, [module, *parts]))
            and not any(self._users_code())
            and not any(parameter._backward_hooks for parameter in self._parameters)
        )

    def _users_code(self) -> tuple[bool, bool]:
        """Whether any layer has a hook, and whether any has a forward of its own."""
        return any(self._hooks), any("forward" in own for own in map(vars, self._layers))

    def _state(self) -> list[Any]:
        """Each step waits for this, so it leaves the loops over hundreds of layers to C."""
        children = map(methodcaller("values"), map(attrgetter("_modules"), self._layers))
        return [
            self._phase(),
            (self._module.training, *self._module._modules.values()),
            [*map(attrgetter("training"), self._layers), *chain.from_iterable(children), self._users_code()],
            [*map(attrgetter("requires_grad"), self._parameters)],
            any(map(attrgetter("_backward_hooks"), self._parameters)),
            [
                value
                for own in self._tunable
                for value in own.values()
                if isinstance(value, int | float | str | None)
            ],
        ]


class ReplayedStep:
    """Replays `step` with its backward, while `watch` sees no change. `step` gives "loss" and more."""

    replaces_backward = True

    def __init__(self, step: Callable[[Batch], Batch], module: LightningModule, watch: Watch) -> None:
        self._step, self._module, self._watch = step, module, watch
        self._recorder = Recorder(self._run, empty_cache=True)
        self.forget()

    def fits(self) -> bool:
        """Whether this step may be replayed. After any change, it is recorded anew."""
        if self._watch.has_changed():
            self.forget()
        return self._watch.is_safe

    def forget(self) -> None:
        self._recorder.clear()
        self._parameters = list(self._module.parameters())
        self._gradients: Sequence[Tensor | None] = []

    def __call__(self, inputs: Batch) -> Batch:
        """The step's outputs, which the next call overwrites."""
        outputs, self._gradients = self._recorder(inputs)
        return outputs

    def hand_over_gradients(self) -> None:
        """In place of backward, which the last call has done already."""
        for parameter, gradient in zip(self._parameters, self._gradients, strict=True):
            parameter.grad = gradient

    def _run(self, inputs: Batch) -> tuple[Batch, Sequence[Tensor | None]]:
        self._gradients = []
        for parameter in self._parameters:
            parameter.grad = None
        outputs = self._step(inputs)
        with torch.autocast("cuda", enabled=False):
            outputs["loss"].backward()
        return _detached(outputs), [parameter.grad for parameter in self._parameters]


class DeliveredStep(ReplayedStep):
    """For a Trainer that scales the loss, adds up gradients, or shares them between ranks.

    The recorded backward leaves the parameters alone. The Trainer's own backward then delivers its gradients
    to them, so that the scaler and DDP's hooks see an ordinary step.
    """

    replaces_backward = False

    def __init__(self, step: Callable[[Batch], Batch], module: LightningModule, watch: Watch) -> None:
        super().__init__(step, module, watch)
        # After an error, too: NCCL does not shut down while a graph holds its calls.
        forget = weakref.WeakMethod(self.forget)
        atexit.register(lambda: (method := forget()) and method())

    def forget(self) -> None:
        super().forget()
        # DDP ties each parameter's place in autograd to the default stream, which a recording must not touch.
        self._twins = {each: nn.Parameter(each.detach()) for each in self._parameters if each.requires_grad}

    def __call__(self, inputs: Batch) -> Batch:
        weight = loss_weight(self._module.trainer)  # Without it, half precision would lose small gradients.
        outputs = super().__call__(inputs | {"loss_weight": weight})
        return outputs | {"loss": delivering(outputs["loss"], weight, self._gradients, list(self._twins))}

    def _run(self, inputs: Batch) -> tuple[Batch, Sequence[Tensor | None]]:
        self._gradients = []
        with _replaced(self._module, self._twins):
            outputs = self._step(inputs)
            twins, weight = list(self._twins.values()), inputs["loss_weight"]
            with torch.autocast(weight.device.type, enabled=False):
                return _detached(outputs), torch.autograd.grad(
                    outputs["loss"], twins, weight, allow_unused=True
                )


def replayed(step: Callable[[Batch], Batch], module: LightningModule, watch: Watch) -> ReplayedStep | None:
    """The form of `step` that suits the module's Trainer, if it can be recorded."""
    trainer = module.trainer
    if torch.is_anomaly_enabled() or backend_for(module.device) != "cuda":
        return None
    if isinstance(trainer.strategy, SingleDeviceStrategy):
        is_plain = trainer.accumulate_grad_batches == 1 and trainer.scaler is None
        return (ReplayedStep if is_plain else DeliveredStep)(step, module, watch)
    is_ddp = type(trainer.strategy) is DDPStrategy  # Its subclasses may shard the weights.
    return DeliveredStep(step, module, watch) if is_ddp and _can_record_messages(module) else None


def _can_record_messages(module: nn.Module) -> bool:
    """Norm layers may pool their statistics within the step. Only NCCL does so without the host."""
    pools = any(isinstance(layer, InPlaceABNSync | nn.SyncBatchNorm) for layer in module.modules())
    return not pools or "nccl" in dist.get_backend()


def _detached(outputs: Batch) -> Batch:
    return {name: value.detach() for name, value in outputs.items()}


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
