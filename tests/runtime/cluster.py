"""A Dask cluster of two processes that listens on loopback only, for the tests and the benchmark."""

from contextlib import contextmanager


@contextmanager
def two_workers(*, threads):
    from distributed import Client, LocalCluster

    # With no dashboard the scheduler still serves its metrics, by default on a fixed port.
    scheduler = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    options = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": None, "scheduler_kwargs": scheduler}
    with LocalCluster(n_workers=2, threads_per_worker=threads, **options) as cluster, Client(cluster) as client:
        yield client
