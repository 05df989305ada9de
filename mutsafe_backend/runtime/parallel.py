"""A parallel map for compiling, which works at any point of the interpreter's life.

`concurrent.futures` refuses work once the main thread has returned, although other threads may still compile.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def parallel_map(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Applies `function` to each item, on a thread for each core. The first error stops new items and is raised."""
    waiting, lock = iter(range(len(items))), threading.Lock()
    results: dict[int, Result] = {}
    errors: list[BaseException] = []

    def work() -> None:
        try:
            while not errors:
                with lock:
                    place = next(waiting, None)
                if place is None:
                    return
                results[place] = function(items[place])
        except BaseException as error:
            errors.append(error)

    workers = []
    # Python 3.12.0 to 3.12.2 start no thread after the main one has returned. The caller then does all the work.
    with contextlib.suppress(RuntimeError):
        for _ in range(min(len(items), os.cpu_count() or 1) - 1):
            worker = threading.Thread(target=work, name="mutsafe compiler")
            worker.start()
            workers.append(worker)
    work()
    for worker in workers:
        worker.join()
    if errors:
        raise errors[0]
    return [results[place] for place in range(len(items))]
