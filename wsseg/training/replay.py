"""A training step's forward and backward as one CUDA graph.

The host takes several times longer to launch a step's kernels one by one than a fast GPU takes to run them.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from wsseg.training.sources import Batch


class ReplayedStep:
    """Runs `step` as it is once, which builds what a recording must not. Then records it, and replays that.

    `step` gives named tensors, "loss" among them. Until `forget`, it must launch the same kernels for any
    inputs of the same shapes, and keep all its state on the GPU, changing it only in place.
    """

    def __init__(self, step: Callable[[Batch], Batch], parameters: Iterable[Tensor]) -> None:
        self._step, self._parameters = step, list(parameters)
        self._stream = torch.cuda.Stream()
        self.forget()

    def forget(self) -> None:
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
