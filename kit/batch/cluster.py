"""Connect to a Dask cluster, and run one job at a time on each of its workers.

The driver assigns jobs itself, because Dask's worker resources and `as_completed` cannot replace it:

- A task that requires a resource never starts on a worker that did not declare it, and any scheduler must serve.
- Dask assigns all such tasks to workers at once. A worker's death then counts against every task that was queued on it,
  and the input files of all runs are in memory together.
- Only the driver knows which workers share GPUs, and `as_completed` does not return when a worker joins or leaves.
"""

from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, NamedTuple

from kit import credentials, memory
from kit.batch import inputs, jobs

if TYPE_CHECKING:
    from distributed import Client, Future, deploy

type Scheduler = "str | deploy.Cluster"
type Outcome = jobs.Files | str  # the run directory, or the error that prevented one

_MAX_ATTEMPTS = 3  # a job that loses this many workers is probably what kills them
_BYTES_PER_RUN = 6 * 2**30  # the memory that a notebook may need with its defaults


@contextmanager
def connect_client(scheduler: Scheduler | None, worker_count: int | None, run_count: int) -> Iterator["Client"]:
    """Yield a client of `scheduler`, or else of an in-process cluster, to which no other process can submit tasks."""
    try:
        from dask import config, system
        from distributed import Client, LocalCluster
    except ImportError:
        raise RuntimeError("A sweep needs Dask: pip install 'dask[distributed]'.") from None
    settings = {
        "distributed.admin.large-graph-warning-threshold": "10GB",  # a job carries its input files
        "distributed.scheduler.http.routes": [],
        "distributed.worker.http.routes": [],
    }
    with config.set(settings), ExitStack() as stack:
        if scheduler is None:
            cpu_capacity = min(system.CPU_COUNT, memory.get_available_memory() // _BYTES_PER_RUN)
            worker_count = worker_count or len(jobs.list_visible_gpus()) or cpu_capacity
            worker_count = max(1, min(worker_count, run_count))
            cluster = LocalCluster(
                n_workers=worker_count,
                threads_per_worker=max(1, system.CPU_COUNT // worker_count),
                processes=False,  # each run already has a kernel process
                scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
                memory_limit=0,
                silence_logs="error",
            )
            scheduler = stack.enter_context(cluster)
        try:
            client = Client(scheduler, set_as_default=False, timeout=15)
        except OSError:
            raise OSError(credentials.redact_text(f"Cannot connect to a Dask scheduler at {scheduler}.")) from None
        yield stack.enter_context(client)


class _Task(NamedTuple):
    run_key: str
    future: "Future"
    local_rank: int


class Dispatcher:
    """Assigns runs to idle workers, and retries a run whose worker died or whose task was cancelled.

    Args:
        client: The connection to the cluster.
        jobs_by_key: The job of each run, in the order in which they start.
    """

    def __init__(self, client: "Client", jobs_by_key: dict[str, jobs.Job]) -> None:
        self._client = client
        self._jobs = jobs_by_key
        self._waiting = deque(jobs_by_key)
        self._attempt_counts = Counter[str]()  # by run key
        self._running: dict[str, _Task] = {}  # by worker address
        self._allocations: dict[str, object] = {}  # from `jobs.get_gpu_allocation`, by worker address

    def run_jobs(self, log: Callable[[str], None]) -> Generator[tuple[str, Outcome]]:
        """Yield each run's key and outcome as it ends. Closing the generator kills the kernels that are running."""
        from distributed import wait

        try:
            while self._waiting or self._running:
                workers = self._client.scheduler_info(n_workers=-1)["workers"]
                hosts = {address: worker["host"] for address, worker in workers.items()}
                yield from self._collect_outcomes(hosts)
                self._submit_jobs(hosts)
                if futures := [task.future for task in self._running.values()]:
                    # The timeout bounds the delay before a worker that joined or died is noticed.
                    with suppress(TimeoutError, CancelledError), self._client.as_current():
                        wait(futures, timeout=1, return_when="FIRST_COMPLETED")
                elif self._waiting:
                    log("Waiting for a worker to join the scheduler.")
                    self._client.wait_for_workers(1)
        finally:
            if self._running and self._client.status == "running":
                self._cancel_tasks(list(self._running.values()))

    def _collect_outcomes(self, hosts: dict[str, str]) -> Iterator[tuple[str, Outcome]]:
        """Yield the runs that have ended, and requeue those that were cancelled or whose worker is not in `hosts`."""
        for address, task in list(self._running.items()):
            if task.future.status == "finished":
                if isinstance(result := task.future.result(), inputs.InputChangedError):
                    raise result
                yield task.run_key, result
            elif task.future.status == "error":
                error = task.future.exception()
                yield task.run_key, credentials.redact_text(f"{type(error).__name__} on the worker: {error}")
            elif address in hosts and not task.future.cancelled():
                continue  # still running
            else:
                self._cancel_tasks([task])
                if self._attempt_counts[task.run_key] < _MAX_ATTEMPTS:
                    self._waiting.appendleft(task.run_key)
                elif address in hosts:
                    yield task.run_key, f"The scheduler cancelled this run's task, after {_MAX_ATTEMPTS} attempts."
                else:
                    yield task.run_key, f"{_MAX_ATTEMPTS} workers died during this run, probably out of memory."
            del self._running[address]

    def _submit_jobs(self, hosts: dict[str, str]) -> None:
        """Start a waiting run on each idle worker. `hosts` maps each worker's address to its machine."""
        if new_workers := [address for address in hosts if address not in self._allocations]:
            # A worker that cannot reply still gets a job, whose failure then reports the cause.
            replies = self._client.run(jobs.get_gpu_allocation, workers=new_workers, on_error="ignore")
            self._allocations |= dict.fromkeys(new_workers) | replies
        for address in hosts:
            if self._waiting and address not in self._running:
                host_workers = [peer for peer in hosts if hosts[peer] == hosts[address]]
                self._submit_job(self._waiting.popleft(), address, host_workers)

    def _submit_job(self, run_key: str, address: str, host_workers: list[str]) -> None:
        gpu_peers = [peer for peer in host_workers if self._allocations[peer] == self._allocations[address]]
        used_ranks = {self._running[peer].local_rank for peer in gpu_peers if peer in self._running}
        local_rank = min(set(range(len(gpu_peers))) - used_ranks)
        future = self._client.submit(
            jobs.run_job,
            self._jobs[run_key].with_staged_inputs(),  # only now, so that no waiting job holds its files in memory
            host_worker_count=len(host_workers),
            local_rank=local_rank,
            local_world_size=len(gpu_peers),
            pure=False,
            workers=address,
            allow_other_workers=True,  # otherwise fetching a result that was just lost would block indefinitely
        )
        self._running[address] = _Task(run_key, future, local_rank)
        self._attempt_counts[run_key] += 1

    def _cancel_tasks(self, tasks: list[_Task]) -> None:
        """Cancel `tasks` and kill their kernels, since Dask cannot interrupt a task that has started."""
        self._client.cancel([task.future for task in tasks])
        self._client.run(jobs.kill_kernels, [task.future.key for task in tasks], on_error="ignore")
