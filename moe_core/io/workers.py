"""The pool of reader threads."""

import queue
import threading
import weakref
from collections.abc import Callable

from moe_core.checkpoint.index import File
from moe_core.io.alignment import allocate_bounce_buffers
from moe_core.io.reader import Reader


class ReadTask:
    """A cancellable read. A `Future` can stay locked after a `KeyboardInterrupt`."""

    def __init__(self, read: Callable[[Reader], int], files: list[File]) -> None:
        """`read` returns the number of bytes that it read from `files`."""
        self._read, self.files = read, files
        self.has_started = self._is_cancelled = False
        self.result: int | Exception | None = None
        self._completion = threading.Lock()  # A one-shot event: the waiter never releases it.
        self._completion.acquire()

    def run(self, reader: Reader) -> None:
        self.has_started = True
        try:
            self.result = 0 if self._is_cancelled else self._read(reader)
        except Exception as error:
            self.result = error
        self._completion.release()

    def cancel(self) -> bool:
        """Returns whether the task will never read."""
        self._is_cancelled = True  # Like `run`, write one flag before reading the other.
        return not self.has_started

    def wait(self, timeout: float) -> None:
        if self.result is None:
            self._completion.acquire(timeout=timeout)

    def get_byte_count(self) -> int:
        """Raises the task's error, if it failed."""
        if isinstance(self.result, Exception):
            raise self.result
        return self.result or 0


_TaskQueue = queue.SimpleQueue[ReadTask | None]


class ReaderPool:
    """Its threads are daemons, unlike an executor's, so a stalled read cannot block exit."""

    def __init__(self, thread_count: int, bounce_bytes: int) -> None:
        self.thread_count = thread_count
        self._queue = tasks = _TaskQueue()
        for buffer in allocate_bounce_buffers(thread_count, bounce_bytes):
            arguments = tasks, Reader(buffer if bounce_bytes else None)
            threading.Thread(None, _run_tasks, "moe-reader", arguments, daemon=True).start()
            weakref.finalize(self, tasks.put, None).atexit = False

    def submit(self, task: ReadTask) -> None:
        self._queue.put(task)


def _run_tasks(tasks: _TaskQueue, reader: Reader) -> None:
    while task := tasks.get():
        task.run(reader)
        del task  # It references the target memory, which an idle thread must not keep alive.
