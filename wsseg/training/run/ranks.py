"""The processes of one run. However they were started, torchrun's variables describe them."""

import atexit
import datetime
import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments import LightningEnvironment, SLURMEnvironment
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

from wsseg.progress import say, showing_progress
from wsseg.training.run import USER_ERRORS
from wsseg.training.run.signals import handling
from wsseg.workers import available_cores

T = TypeVar("T")

# A rank may wait for another to fill a cache or judge the classes. NCCL's default is ten minutes.
PATIENCE = datetime.timedelta(hours=24)


def launcher_variables() -> dict[str, str]:
    """torchrun's variables if it, or srun, started this process; otherwise empty.

    Lightning's SLURMEnvironment does not see an srun inside salloc, and refuses `srun -n2`.
    """
    env = os.environ
    if "TORCHELASTIC_RUN_ID" in env:
        return {name: env[name] for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE")}
    if (tasks := int(env.get("SLURM_STEP_NUM_TASKS", 1))) == 1:
        return {}
    if "," in env.get("SLURM_STEP_TASKS_PER_NODE", ""):
        raise ValueError("Every node must run the same number of tasks. Give srun --ntasks-per-node.")
    nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_NODELIST", "127.0.0.1")
    # Steps of one job may run side by side, so each has its own port.
    port = 15000 + (int(env.get("SLURM_JOB_ID", 0)) + 101 * int(env.get("SLURM_STEP_ID", 0))) % 10000
    return {
        "MASTER_ADDR": env.get("MASTER_ADDR") or SLURMEnvironment.resolve_root_node_address(nodes),
        "MASTER_PORT": env.get("MASTER_PORT") or str(port),
        "WORLD_SIZE": str(tasks),
        "LOCAL_WORLD_SIZE": str(
            tasks // int(env.get("SLURM_STEP_NUM_NODES") or env.get("SLURM_NNODES", "1"))
        ),
        "RANK": env["SLURM_PROCID"],
        "LOCAL_RANK": env["SLURM_LOCALID"],
        "GROUP_RANK": env["SLURM_NODEID"],
    }


class Ranks:
    """This process's place among `size`. Messages go through the one group that the gradients use."""

    def __init__(self, size: int, devices: tuple[torch.device, ...]) -> None:
        self.size, self.is_first = size, size == 1 or os.environ["RANK"] == "0"
        self.device = devices[int(os.environ["LOCAL_RANK"]) if size > 1 else 0]
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if size > 1 and not dist.is_initialized():  # Under torchrun, the jobs of a sweep share one group.
            dist.init_process_group("nccl" if self.device.type == "cuda" else "gloo", timeout=PATIENCE)
            atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)

    def say(self, message: str) -> None:
        """Print once for the whole run."""
        if self.is_first:
            say(message)

    def from_first(self, work: Callable[[], T]) -> T:
        """Do `work` on rank 0 alone; every rank gets its result, or its error."""
        outcome: list[Any] = [None, None]
        try:
            outcome[0] = work() if self.is_first else None
        except USER_ERRORS as error:
            outcome[1] = error
        if self.size > 1:
            dist.broadcast_object_list(outcome, src=0)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    def largest(self, *values: int) -> list[int]:
        """Each value's maximum over the ranks."""
        if self.size == 1:
            return list(values)
        pooled = torch.tensor(values, dtype=torch.int64, device=self.device)
        dist.all_reduce(pooled, dist.ReduceOp.MAX)
        return pooled.tolist()


def _run_rank(rank: int, job: Callable[[], Any], environment: Mapping[str, str], outcomes: Any) -> None:
    parent: Any = multiprocessing.parent_process()
    threading.Thread(target=lambda: (parent.join(), os._exit(1)), daemon=True).start()  # even after SIGKILL
    os.environ.clear()  # The fork server's is as old as the server.
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank))
    share = max(available_cores() // int(environment["WORLD_SIZE"]), 1)
    torch.set_num_threads(int(environment.get("OMP_NUM_THREADS") or share))
    try:
        outcomes.put(job())
    except USER_ERRORS as error:
        error.add_note(f"On rank {rank}:\n{traceback.format_exc()}")
        outcomes.put(error)
        raise SystemExit(1) from None


def run_on_local_ranks(job: Callable[[], T], size: int) -> T:
    """Run the picklable `job` in `size` new processes, and fail as the first of them fails.

    Lightning's launchers either run the whole program again, which a sweep's job or `wsseg.train` cannot
    be singled out from, or end their processes before the run is scored.
    """
    method = "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"
    multiprocessing.set_forkserver_preload(
        ["wsseg.training.run.launch"]
    )  # One import of torch for all ranks.
    outcomes = multiprocessing.get_context(method).SimpleQueue()
    environment = {**os.environ, "WORLD_SIZE": str(size), "GROUP_RANK": "0", "MASTER_ADDR": "127.0.0.1"}
    environment["MASTER_PORT"] = str(LightningEnvironment().main_port)
    ranks: Any = torch.multiprocessing.start_processes(
        _run_rank, (job, environment, outcomes), size, join=False, start_method=method
    )
    received: list[int] = []

    def pass_on(number: int, _frame: object) -> None:
        received.append(number)
        # Never SIGINT: a terminal has sent the ranks their own, and a second would mean "at once".
        for process in ranks.processes:
            process.kill() if received.count(signal.SIGINT) > 1 else process.terminate()

    try:
        with handling(pass_on), showing_progress(False):  # Rank 0 shows it.
            while not ranks.join(grace_period=3):  # Rank 0 has the logger to close and the last word.
                pass
    except (ProcessExitedException, ProcessRaisedException) as end:
        while not outcomes.empty():
            if isinstance(outcome := outcomes.get(), Exception):
                raise outcome from None  # The other ranks have only lost their connection to this one.
        status = 128 + received[0] if received else getattr(end, "exit_code", None)
        if status in (128 + signal.SIGINT, 128 + signal.SIGTERM):
            raise SystemExit(status) from None
        if status is None:
            raise
        raise ChildProcessError(
            f"Rank {end.error_index} ended with status {status}, so the run was stopped."
        ) from None
    if outcomes.empty():  # torch lets a rank that Ctrl-C ends before it has begun exit with 0.
        raise KeyboardInterrupt
    return outcomes.get()
