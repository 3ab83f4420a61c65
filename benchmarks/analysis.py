"""nbkit's own share of `profile`: all of its time but ONNX Runtime's loading and running."""

import statistics
import time
from contextlib import ExitStack
from unittest import mock

import nbkit
from benchmarks.session import raw_session
from benchmarks.timing import print_header, print_ratio, race
from nbkit.backends._ort import ort
from tests.analysis.graphs import chain
from tests.real_models import MINILM, downloaded


def own_seconds(source, inputs=None):
    """Writing its trace, and freeing a session, count as ORT's. Reading the weights for it counts as nbkit's."""
    spent = []

    def timed(function):
        def wrapper(*arguments, **options):
            start = time.perf_counter()
            try:
                return function(*arguments, **options)
            finally:
                spent.append(time.perf_counter() - start)

        return wrapper

    session, kind = nbkit.Session(backend="cpu"), ort.InferenceSession
    with ExitStack() as patches:
        for name in ("__init__", "run", "end_profiling"):
            patches.enter_context(mock.patch.object(kind, name, timed(getattr(kind, name))))
        patches.enter_context(mock.patch.object(kind, "__del__", timed(lambda self: vars(self).clear()), create=True))
        start = time.perf_counter()
        nbkit.profile(source, inputs, session=session, progress=False)
        return time.perf_counter() - start - sum(spent)


def main():
    path = str(downloaded(MINILM))
    print_header("onnxruntime")
    inputs = nbkit.load_model(path).example_inputs(dims={"sequence_length": 128})
    ours, loads = [], []
    for _ in range(5):
        ours.append(own_seconds(path, inputs))
        loads.append(race({"raw": lambda: raw_session(path)}, rounds=2)["raw"])
    print_ratio("MiniLM, 20 runs, beside one cold `InferenceSession(path)`", *map(statistics.median, (ours, loads)), 1)
    base = own_seconds(chain(6000)) / 6000
    for nodes in (20_000, 60_000):
        print_ratio(f"A node among {nodes:,}, beside one among 6,000", own_seconds(chain(nodes)) / nodes, base, 1.25)


if __name__ == "__main__":
    main()
