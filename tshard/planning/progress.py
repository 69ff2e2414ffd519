"""Tells the user, every few seconds, what a long search is doing."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

INTERVAL = 5.0


@contextmanager
def progress(first: str) -> Iterator[Callable[[str], None]]:
    """Gives a function that sets the message. A short search prints nothing."""
    messages, start, done = [first], time.monotonic(), threading.Event()

    def show() -> None:
        while not done.wait(INTERVAL):
            print(f"tshard: {time.monotonic() - start:.0f} s, {messages[-1]}", file=sys.stderr)

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield messages.append
    finally:
        done.set()
        thread.join()
