"""One example on each core. NumPy's products and passes release the interpreter's lock, so threads serve."""

import collections
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor

import threadpoolctl

from roboc_keras.adapters.runtime import usable_cores

_worker = threading.local()


def workers(items: int) -> int:
    return max(min(usable_cores(), items), 1)


def each[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], ahead: int = 1
) -> Generator[Result]:
    """The results, in order. Each worker has up to `ahead` items in hand. Closing this abandons them."""
    count = workers(len(items))
    if count == 1 or hasattr(_worker, "abandoned"):
        yield from map(function, items)
        return
    abandoned = threading.Event()
    pending: collections.deque[Future[Result]] = collections.deque()
    with (
        threadpoolctl.threadpool_limits(usable_cores() // count, "blas"),
        ThreadPoolExecutor(count, initializer=setattr, initargs=(_worker, "abandoned", abandoned)) as pool,
    ):
        try:
            for item in items:
                if len(pending) == ahead * count:
                    yield pending.popleft().result()
                pending.append(pool.submit(function, item))
            while pending:
                yield pending.popleft().result()
        finally:
            abandoned.set()
            pool.shutdown(cancel_futures=True)


def stop_if_abandoned() -> None:
    """Long work calls this now and then, so that Ctrl-C need not wait for it."""
    if hasattr(_worker, "abandoned") and _worker.abandoned.is_set():
        raise CancelledError
