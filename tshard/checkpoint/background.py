"""A save that a thread finishes, also after the program's last line."""

from __future__ import annotations

import atexit
import logging
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from tshard.checkpoint import job
from tshard.checkpoint.job import CheckpointError

_log = logging.getLogger("tshard")


class PendingSave:
    """A checkpoint that is being written in the background. `save_checkpoint` makes it.

    Waiting is optional: the save outlives `destroy_process_group()`, and the program does not end
    before it. A failure is logged at once. It is raised by `wait()`, or else by the next save or
    load; if there is none, the program ends with exit code 1.

    Example:
        ```py
        pending = tshard.save_checkpoint(folder, model, optimizer, asynchronous=True)
        train_some_more()
        pending.wait()
        ```
    """

    _latest: PendingSave | None = None  # Until someone has waited for it.

    def __init__(self, write: Callable[[], None]) -> None:
        group = job.background_group()

        def run() -> None:
            try:
                with job.talking_through(group):
                    write()
            except Exception as error:
                _log.error("A background save failed: %s", error)
                if isinstance(error, CheckpointError):
                    raise
                raise CheckpointError(f"a background save failed: {error}") from error

        thread = ThreadPoolExecutor(1, "tshard-save")  # Python joins it before it exits.
        self._future, PendingSave._latest = thread.submit(run), self
        thread.shutdown(wait=False)

    def wait(self) -> None:
        """Return once the checkpoint has taken effect. One rank may call this alone.

        Raises:
            CheckpointError: The save failed on some rank.
        """
        self._future.exception()  # A wait that Ctrl-C ends has not seen the outcome.
        if PendingSave._latest is self:
            PendingSave._latest = None
        self._future.result()


def finish_last_save() -> None:
    if PendingSave._latest is not None:
        PendingSave._latest.wait()


@atexit.register
def _fail_if_last_save_failed() -> None:
    """Raising here would leave the exit code at 0, and a scheduler would take the job for done."""
    last = PendingSave._latest
    if last is None or not last._future.done():  # In a forked child it is never done.
        return
    if (error := last._future.exception()) is not None:
        try:
            print(f"tshard: the last checkpoint was not saved: {error}", file=sys.stderr)
            logging.shutdown()
            sys.stderr.flush()
            sys.stdout.flush()
        finally:
            os._exit(1)
