"""A function of tensors as CUDA graphs: a fast GPU runs kernels sooner than the host can launch them."""

from collections.abc import Callable, Hashable
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

Arguments = ParamSpec("Arguments")
Outputs = TypeVar("Outputs")


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Any]
    outputs: Any


class Recorder(Generic[Arguments, Outputs]):
    """Calls `function` from a CUDA graph, with one graph for each kind of arguments that keeps coming.

    The first call of a kind is an ordinary one, which builds what a recording must not. The second records,
    and from then on calls replay. Each call does the function's work once, so a training step may change
    state and run its backward. Without CUDA tensors among the arguments, `function` is simply called.

    Args:
        function: Takes tensors and hashable constants, also inside lists, tuples and dicts. For the same
            shapes, types and constants it must launch the same kernels, never wait for the GPU, and change
            its state only in place. If that stops being true, call `clear`.
        empty_cache: Give cached memory back before recording, as the graphs cannot use it. This waits for
            the GPU.

    Returns:
        What `function` does. The next call, of any kind, may overwrite those tensors.

    Example:
        >>> forward = Recorder(network)
        >>> logits = [forward(batch).clone() for batch in batches]
    """

    def __init__(self, function: Callable[Arguments, Outputs], *, empty_cache: bool = False) -> None:
        self._function, self._empty_cache = function, empty_cache
        self._stream: torch.cuda.Stream | None = None
        self.clear()

    def clear(self) -> None:
        """Forget the graphs, and free their memory."""
        self._recordings: dict[Hashable, _Recording | None] = {}  # None: met once
        self._pool: Any = None  # of memory, which the graphs share

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Outputs:
        leaves, structure = tree_flatten((args, kwargs))
        device = next((leaf.device for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_cuda), None)
        if device is None:
            return self._function(*args, **kwargs)

        def call(values: list[Any]) -> Outputs:
            args, kwargs = tree_unflatten(values, structure)
            return self._function(*args, **kwargs)

        kind = (
            str(structure),
            *((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves),
        )
        with torch.cuda.device(device):
            if kind not in self._recordings:
                self._recordings[kind] = None
                return self._on_own_stream(lambda: call(leaves))
            recording = self._recordings[kind] = self._recordings[kind] or self._record(call, leaves)
            for static, leaf in zip(recording.inputs, leaves, strict=True):
                if isinstance(leaf, Tensor):
                    static.copy_(leaf)
            recording.graph.replay()
        return recording.outputs

    def _record(self, call: Callable[[list[Any]], Outputs], leaves: list[Any]) -> _Recording:
        """Not with `torch.cuda.graph`, which always waits for the GPU and empties the cache."""
        if self._empty_cache:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        graph, self._pool = torch.cuda.CUDAGraph(), self._pool or torch.cuda.graph_pool_handle()
        inputs = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]

        def capture() -> Outputs:
            # Relaxed, because other threads go on pinning memory.
            graph.capture_begin(self._pool, capture_error_mode="relaxed")
            try:
                return call(inputs)
            finally:
                graph.capture_end()

        return _Recording(graph, inputs, self._on_own_stream(capture))

    def _on_own_stream(self, work: Callable[[], Outputs]) -> Outputs:
        """The default stream cannot be recorded, and libraries set up their workspaces for each stream."""
        usual, own = torch.cuda.current_stream(), self._stream or torch.cuda.Stream()
        self._stream = own
        own.wait_stream(usual)
        # Cached casts of the weights would be freed under the graph.
        uncached = torch.autocast("cuda", enabled=torch.is_autocast_enabled("cuda"), cache_enabled=False)
        with torch.cuda.stream(own), uncached:
            outputs = work()
        usual.wait_stream(own)
        return outputs
