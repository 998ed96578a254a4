"""Checks that contenders agree, then measures them."""

import contextlib
import functools
import gc
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from benchmarks.settings import BenchmarkSettings
from benchmarks.table import Row

__all__ = ["Bench", "Disagreement", "Row", "check_agreement"]

_CYCLES_PER_SECOND = 2.5e9  # Faster than any GPU's clock, so that a pause is never too short.
_MOST_CALLS = 16


class Disagreement(ValueError):
    """Two contenders computed different things, so their times would mean nothing."""


def check_agreement(name: str, got: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> float:
    """The largest error, as ‖got - expected‖ / ‖expected‖."""
    errors = [
        float((a.float() - b.float()).norm() / b.float().norm().clamp(min=1e-20))
        for a, b in zip(got, expected, strict=True)
    ]
    for error in errors:
        if not error <= tolerance:
            raise Disagreement(f"{name} differs from eager PyTorch by {error:.2g}, over {tolerance:.2g}.")
    return max(errors)


@dataclass(frozen=True)
class Bench:
    """The `BenchmarkSettings` that a benchmark reads, and the ways to measure."""

    device: torch.device
    compile: bool = True
    warm: bool = False
    small: bool = False
    repeats: int = 7
    photos: str | None = None
    ckpt: str | None = None
    against: str | None = None
    sets: Sequence[str] = ()
    features: Sequence[str] = ()
    train_keys: Sequence[str] = ()

    @classmethod
    def from_settings(cls, settings: BenchmarkSettings) -> "Bench":
        has_gpu = torch.cuda.is_available()
        if settings.device == "cuda" and not has_gpu:
            raise ValueError("device=cuda needs a GPU, and torch finds none.")
        torch.manual_seed(0)
        values = {
            field.name: getattr(settings, field.name) for field in fields(cls) if field.name != "device"
        }
        return cls(torch.device("cuda" if has_gpu and settings.device != "cpu" else "cpu"), **values)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def describe(self) -> dict[str, Any]:
        return {
            "device": torch.cuda.get_device_name() if self.on_gpu else "cpu",
            "torch": torch.__version__,
            "copy_gb_per_second": round(self.bandwidth / 1e9),
            "repeats": self.repeats,
        }

    @functools.cached_property
    def bandwidth(self) -> float:
        """Bytes read plus bytes written in a second, by a large copy."""
        source = torch.rand(2**16 if self.small else 2**28 if self.on_gpu else 2**25, device=self.device)
        target = torch.empty_like(source)
        return 2 * source.nbytes / self.device_time(lambda: target.copy_(source)) * 1e6

    def compare(
        self,
        name: str,
        ours: Callable[..., Tensor],
        eager: Callable[..., Tensor],
        inputs: Sequence[Tensor],
        *,
        moved_bytes: int | None = None,
        tolerance: float = 1e-4,
        compiled: Callable[..., Tensor] | bool = True,
        trust_only_cpu: bool = False,
    ) -> Row:
        """Device time of `ours(*inputs)` and its peers, with backward to the inputs that require a gradient.

        `moved_bytes` gives the floor. `compiled` may be a function to time in place of the compiled `eager`.
        With `trust_only_cpu`, the expected results are those of `eager` on the CPU.
        """
        contenders = {"ours": ours, "eager": eager}
        if self.compile and compiled is not False:
            torch.compiler.reset()
            whole = torch.compile(eager, fullgraph=True, dynamic=False)
            contenders["compiled"] = whole if compiled is True else compiled
        grad = torch.randn_like(eager(*inputs)) if any(x.requires_grad for x in inputs) else None

        def step(function: Callable[..., Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
            out = function(*tensors)
            if grad is None:
                return [out]
            leaves = [x for x in tensors if x.requires_grad]
            return [out.detach(), *torch.autograd.grad(out, leaves, grad)]

        if self.warm:
            step(contenders.get("compiled", eager), inputs)
            return Row(name, "us", 0)
        expected = step(eager, inputs)
        notes: dict[str, float | str] = {}
        if trust_only_cpu:
            on_device, expected = expected, step(lambda *xs: eager(*(x.cpu() for x in xs)).to(xs[0]), inputs)
            notes["eager's error"] = check_agreement(name, on_device, expected, math.inf)
        notes["error"] = check_agreement(name, step(ours, inputs), expected, tolerance)
        if "compiled" in contenders:
            try:
                check_agreement(name, step(contenders["compiled"], inputs), expected, tolerance)
            except (Disagreement, RuntimeError) as error:  # The peer's fault should not cost the row.
                del contenders["compiled"]
                notes["compiled peer dropped:"] = type(error).__name__
        del expected
        copies = itertools.cycle(self._copies(inputs))
        times = {
            label: self.device_time(functools.partial(lambda f: step(f, next(copies)), function))
            for label, function in contenders.items()
        }
        floor = None if moved_bytes is None else moved_bytes / self.bandwidth * 1e6
        return Row(name, "us", times["ours"], times["eager"], times.get("compiled"), floor, notes)

    def device_time(self, call: Callable[[], Any]) -> float:
        """Median microseconds that a call keeps the GPU busy. On the CPU, its wall time.

        The GPU is paused while a batch of calls is queued, so that Python's share is left out. A batch that
        took longer than the pause to queue counts only if all did.
        """
        if not self.on_gpu:
            return self.wall_time(call)
        once = self.wall_time(call, calls=1, repeats=2) / 1e6
        calls = max(1, min(_MOST_CALLS, int(0.004 / once)))
        pause = min(2 * calls * once + 0.001, 0.05)
        timings: list[float] = []
        late: list[float] = []
        for _ in range(self.repeats):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            torch.cuda._sleep(int(pause * _CYCLES_PER_SECOND))
            start.record()
            for _ in range(calls):
                call()
            end.record()
            outlasted_pause = start.query()
            end.synchronize()
            (late if outlasted_pause else timings).append(start.elapsed_time(end) * 1e3 / calls)
        return statistics.median(timings or late)

    def wall_time(self, call: Callable[[], Any], calls: int = 3, repeats: int | None = None) -> float:
        """Median microseconds on the clock for a call, in batches of `calls`, after one call to warm up."""
        call()
        timings = []
        for _ in range(repeats or self.repeats):
            self.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                call()
            self.synchronize()
            timings.append((time.perf_counter() - start) * 1e6 / calls)
        return statistics.median(timings)

    def replay_time(self, call: Callable[[], Any]) -> float:
        """Median microseconds on the clock for a call that is replayed from a CUDA graph."""
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            call()
        with torch.cuda.graph(graph, stream=stream):
            call()
        return self.wall_time(graph.replay, calls=2)

    def peak_memory(self, call: Callable[[], Any]) -> float:
        """MiB of GPU memory held at the call's peak, with what was held before and what graphs keep free."""
        gc.collect()  # An earlier benchmark's models refer to each other.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        call()
        pooled = [each for each in torch.cuda.memory_snapshot() if any(each["segment_pool_id"])]
        kept_free = sum(each["total_size"] - each["allocated_size"] for each in pooled)
        return (torch.cuda.max_memory_allocated() + kept_free) / 2**20

    @contextlib.contextmanager
    def memory_cap(self, limit: int) -> Iterator[None]:
        """Lets torch take only `limit` bytes of the GPU, as on a smaller card."""
        card = torch.cuda.get_device_properties(self.device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, limit / card))
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)

    def synchronize(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()

    def _copies(self, inputs: Sequence[Tensor]) -> list[Sequence[Tensor]]:
        """Enough copies of the inputs that a call does not find its own still in the L2 cache."""
        cache = torch.cuda.get_device_properties(self.device).L2_cache_size if self.on_gpu else 0
        extra = min(4 * cache // sum(x.nbytes for x in inputs), _MOST_CALLS - 1)
        return [
            inputs,
            *([x.detach().clone().requires_grad_(x.requires_grad) for x in inputs] for _ in range(extra)),
        ]
