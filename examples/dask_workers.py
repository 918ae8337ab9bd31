"""Dask spreads tasks over machines; on each one, a runtime runs them on pinned workers.

This starts a cluster on loopback. The same plugin works on any cluster that has aiocpu installed.
"""

from distributed import Client, LocalCluster, Worker, WorkerPlugin

import aiocpu


class OnAiocpu(WorkerPlugin):
    """Make a runtime the default executor of each Dask worker."""

    async def setup(self, worker: Worker) -> None:
        self.runtime = await aiocpu.Runtime().start()
        self.replaced = worker.executors["default"]
        worker.executors["default"] = self.runtime.executor()

    async def teardown(self, worker: Worker) -> None:
        worker.executors["default"] = self.replaced
        await self.runtime.aclose()


def square(number: int) -> tuple[int, int]:
    return number * number, aiocpu.current_worker().cpu.id


def main() -> None:
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=2, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        ) as cluster,
        Client(cluster) as client,
    ):
        client.register_plugin(OnAiocpu())
        squares, cpus = zip(*client.gather(client.map(square, range(200))), strict=True)
    assert list(squares) == [number * number for number in range(200)]
    print(f"200 Dask tasks ran on aiocpu workers, on CPUs {sorted(set(cpus))}; the answer matches")


if __name__ == "__main__":
    main()
