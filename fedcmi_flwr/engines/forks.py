"""Forks of the `local` engine's process, since threads do little for a small model."""

import io
import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection

import torch
from flwr.app import Message

from fedcmi_flwr.errors import NodeLostError, RunError
from fedcmi_flwr.wire.internals import FIRST_NODE

Deliver = Callable[[Message], Message]


def can_fork() -> bool:
    """Tell if forking is safe. It breaks macOS's libraries, and autograd that has seen a GPU."""
    is_allowed = not multiprocessing.current_process().daemon
    return sys.platform == "linux" and is_allowed and not torch.cuda.is_available()


class Forks:
    """Deals nodes to this process and its forks. Those with messages share torch's threads."""

    def __init__(self, deliver: Deliver) -> None:
        self._deliver, self._pipes, self._threads = deliver, list[Connection](), 0
        self._undo = ExitStack()

    @contextmanager
    def running(self, count: int) -> Iterator[None]:
        """Keep `count` forks for as long as the block lasts."""
        self._threads = torch.get_num_threads()
        with self._undo as undo:
            undo.callback(_use_threads, self._threads)
            undo.callback(self._pipes.clear)
            with suppress(OSError):  # where the system allows no more processes, fewer will do
                self._pipes.extend(undo.enter_context(_fork(self._deliver)) for _ in range(count))
            yield

    def deliver(self, messages: list[Message]) -> list[Message]:
        """Return the replies. A failure ends the forks, which may owe some and hold memory."""
        try:
            return self._deal(messages)
        except Exception:
            self._undo.close()
            raise

    def _deal(self, messages: list[Message]) -> list[Message]:
        shares: dict[int, list[Message]] = defaultdict(list)
        for message in messages:
            place = message.metadata.dst_node_id - FIRST_NODE
            shares[place % (len(self._pipes) + 1)].append(message)
        if self._pipes:
            _use_threads(max(1, self._threads // max(1, len(shares))))
        ours = shares.pop(len(self._pipes), [])
        for place, share in shares.items():
            with suppress(OSError):  # if it is gone, that shows below
                self._pipes[place].send((share, torch.get_num_threads()))
        replies = list(map(self._deliver, ours))
        return [reply for place in shares for reply in _receive(self._pipes[place])] + replies


@contextmanager
def _fork(deliver: Deliver) -> Iterator[Connection]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=_serve, args=(deliver, theirs))
    # From a new thread: OpenMP keeps a pool for each, and a fork would wait for ours for ever.
    with theirs, ThreadPoolExecutor(1) as thread:
        thread.submit(process.start).result()
    try:
        yield ours
    finally:
        process.kill()
        process.join()
        ours.close()


def _receive(pipe: Connection) -> list[Message]:
    try:
        replies, printed, warned = pipe.recv()
    except (EOFError, OSError):
        raise NodeLostError(
            "a process that trains clients died, perhaps killed for lack of memory. "
            "With --nodes 1 there is only one."
        ) from None
    sys.stdout.write(printed)
    sys.stderr.write(warned)
    if isinstance(replies, RunError):
        raise replies
    return replies


def _serve(deliver: Deliver, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the launcher gets it too, and ends this
    threading.Thread(target=_end_with_launcher, daemon=True).start()
    while True:
        messages, threads = pipe.recv()
        printed, warned = _capture_output()
        _use_threads(threads)
        try:
            replies: list[Message] | RunError = list(map(deliver, messages))
        except RunError as error:
            replies = error
        pipe.send((replies, printed.getvalue(), warned.getvalue()))


def _capture_output() -> tuple[io.StringIO, io.StringIO]:
    """Collect output for the launcher to print, as a progress bar may hold a stream's lock."""
    printed, warned = io.StringIO(), io.StringIO()
    for logger in (logging.root, *logging.root.manager.loggerDict.values()):
        for handler in getattr(logger, "handlers", ()):
            if vars(handler).get("stream", False) in (sys.stdout, sys.stderr):
                handler.stream = printed if handler.stream is sys.stdout else warned
    sys.stdout, sys.stderr = printed, warned
    return printed, warned


def _use_threads(count: int) -> None:
    if count != torch.get_num_threads():  # setting it empties oneDNN's cache
        torch.set_num_threads(count)


def _end_with_launcher() -> None:
    if launcher := multiprocessing.parent_process():
        launcher.join()
    os._exit(1)
