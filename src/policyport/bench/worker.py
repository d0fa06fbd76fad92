"""A child process that runs functions for its parent, so that a crash or a hang costs a row and not the run."""

import gc
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import IO, Any

from policyport.contract.errors import PolicyportError
from policyport.contract.progress import Progress, silent

_START_TIMEOUT_S, _GRACE_S = 120.0, 2.0


class WorkerFailed(PolicyportError):
    """The function raised something unforeseen, or its process died or hung."""


class WorkerGone(PolicyportError):
    """The process had already ended, over some other request."""


class Worker:
    """Functions and their arguments are pickled, so they must be importable. Only our own two processes talk."""

    def __init__(self, timeout_s: float, preload: tuple[str, ...] = (), progress: Progress = silent) -> None:
        """Returns at once: several workers import their `preload` modules side by side."""
        self._timeout_s, self._progress, self._ready = timeout_s, progress, False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives until `close`)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()", *preload],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(path or os.curdir for path in sys.path)},
        )
        self._replies: SimpleQueue[tuple[str, Any]] = SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def wait_until_ready(self) -> None:
        if self._log.closed:
            raise WorkerGone("The worker has ended.")
        if not self._ready:
            self._reply(max(self._timeout_s, _START_TIMEOUT_S))
            self._ready = True

    def call[**P, T](self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Our own errors are raised here as they were there. Anything else is a WorkerFailed."""
        self.wait_until_ready()
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):  # The listener reports a dead worker.
            _send(self._process.stdin, (function, args, kwargs))
        return self._reply(self._timeout_s)

    def stop(self) -> None:
        """Safe from any thread. A call in flight fails, after a moment to remove its half-written files."""
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_GRACE_S)
        self._process.kill()

    def close(self) -> None:
        self.stop()
        self._process.wait()
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):
            self._process.stdin.close()
        self._log.close()

    def _listen(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as pipe, suppress(EOFError, pickle.UnpicklingError):
            while True:
                self._replies.put(pickle.load(pipe))
        self._replies.put(("ended", None))

    def _reply(self, timeout_s: float) -> Any:
        while True:
            try:
                kind, value = self._replies.get(timeout=timeout_s)
            except Empty:
                self.close()
                raise WorkerFailed(
                    f"The worker hung: it gave no answer in {timeout_s:g} s. If it is only slow, raise --timeout."
                ) from None
            if kind == "returned":
                return value
            if kind == "raised":
                if isinstance(value, WorkerFailed):
                    self.close()  # After a CUDA error, for one, nothing else in that process can be trusted.
                raise value
            if kind == "ended":
                raise WorkerFailed(self._cause_of_death())
            self._progress(value)

    def _cause_of_death(self) -> str:
        status = self._process.wait()
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 400))
        last_words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        self.close()
        if status >= 0:
            cause = f"The worker crashed with exit status {status}."
        elif status == -signal.SIGKILL:
            cause = "The worker was killed, most likely because memory ran out."
        else:
            cause = f"The worker crashed: {signal.strsignal(-status)}."
        return " ".join([cause, *last_words])


def _send(pipe: IO[bytes], message: object) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


_to_parent: IO[bytes]


def tell_parent(message: str) -> None:
    """Progress from inside a worker. It also shows that the worker has not hung."""
    _send(_to_parent, ("progress", message))


def serve() -> None:
    """The child's main loop. It ends when the parent does."""
    global _to_parent
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which saves its rows and ends us.
    _to_parent = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not land among the replies.
    gc.disable()  # Collections take a fifth of torch's import, and find nothing.
    for module in sys.argv[1:]:
        with suppress(ImportError):  # Loading the backend will say what is missing.
            __import__(module)
    gc.freeze()
    gc.enable()
    _send(_to_parent, ("returned", None))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            function, args, kwargs = pickle.load(sys.stdin.buffer)
            _send(_to_parent, _attempt(function, args, kwargs))
    os._exit(128 + signal.SIGTERM)  # Unloading torch in good order takes half a second.


def _attempt(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, Any]:
    try:
        return "returned", function(*args, **kwargs)
    except PolicyportError as error:
        return "raised", error
    except MemoryError as error:
        return "raised", WorkerFailed(f"The worker ran out of memory. {error}".strip())
    except Exception as error:
        return "raised", WorkerFailed(f"{type(error).__name__}: {error}")
