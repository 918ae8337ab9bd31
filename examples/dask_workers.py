"""Dask spreads tasks over machines; on each one, a runtime runs them on pinned workers.

This starts a cluster on loopback. The same plugin works on any cluster that has aiocpu installed.
"""

from distributed import Client, LocalCluster

import aiocpu
from aiocpu.integrations.dask import RuntimePlugin


def square(number: int) -> tuple[int, int]:
    return number * number, aiocpu.current_worker().cpu.id


def main() -> None:
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=2, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        ) as cluster,
        Client(cluster) as client,
    ):
        client.register_plugin(RuntimePlugin())
        squares, cpus = zip(*client.gather(client.map(square, range(200))), strict=True)
    assert list(squares) == [number * number for number in range(200)]
    print(f"200 Dask tasks ran on aiocpu workers, on CPUs {sorted(set(cpus))}; the answer matches")


if __name__ == "__main__":
    main()
