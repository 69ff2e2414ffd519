"""Logs what a long search is doing, every few seconds, to the "tshard" logger at INFO."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

INTERVAL = 5.0  # Seconds between two messages.

logger = logging.getLogger("tshard")


@contextmanager
def progress(first: str) -> Iterator[Callable[[str], None]]:
    """Log the latest message at each interval, and yield the function that sets a new one.

    A thread does the logging, because one call of the solver can last many intervals. Work that
    ends within the first interval logs nothing.
    """
    messages, start, done = [first], time.monotonic(), threading.Event()

    def show() -> None:
        while not done.wait(INTERVAL):
            logger.info("%.0f s, %s", time.monotonic() - start, messages[-1])

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield messages.append
    finally:
        done.set()
        thread.join()
