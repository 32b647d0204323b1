"""Jobs in a process of their own, so that a crash, a hang or a poisoned CUDA context costs only one of them."""

import contextlib
import faulthandler
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ikun.model.errors import GraphError, RunError

Answer = dict[str, Any]  # with the key "failure" if the job failed

_QUOTED_LINES = 12


class Stopped(Exception):
    pass


class Child:
    """Asks a `command` that calls `serve`. A failure may leave the device in any state, so a new process follows it."""

    def __init__(self, command: Sequence[str], stop: threading.Event | None = None) -> None:
        self._command, self._stop = command, stop or threading.Event()
        self._process: _Process | None = None

    def ask(self, request: Sequence[object], patience: float) -> Answer:
        process = self._process = self._process or _Process(self._command)
        answer = process.ask(request, patience, self._stop)
        if "failure" in answer:
            self.close()
        return answer

    def close(self) -> None:
        if self._process:
            self._process.end()
        self._process = None


class _Process:
    def __init__(self, command: Sequence[str]) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (`end` closes it)
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log)
        self._answers = queue.SimpleQueue[bytes]()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                self._answers.put(line)
        self._answers.put(b"")

    def ask(self, request: Sequence[object], patience: float, stop: threading.Event) -> Answer:
        assert self._process.stdin
        with contextlib.suppress(OSError):  # if it has died, its output says so
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            self._process.stdin.flush()
        deadline = time.monotonic() + patience
        while not stop.is_set():
            try:
                line = self._answers.get(timeout=0.05)
            except queue.Empty:
                if time.monotonic() > deadline:
                    return {"failure": f"it did not end within {patience:g} s"}
            else:
                if not stop.is_set():  # the same Ctrl+C may have ended a compiler, which is no failure
                    return json.loads(line) if line.endswith(b"\n") else {"failure": self._cause_of_death()}
        raise Stopped

    def _cause_of_death(self) -> str:
        status = self._process.wait()
        self._log.seek(0)
        _, is_fatal, said = self._log.read().decode(errors="replace").rpartition("Fatal Python error: ")
        lines = said.splitlines()[:_QUOTED_LINES] if is_fatal else said.splitlines()[-_QUOTED_LINES:]
        how = signal.strsignal(-status) if status < 0 else f"status {status}"
        return "\n".join([f"the process crashed: {how}", *filter(None, lines)])

    def end(self) -> None:
        assert self._process.stdin
        self._process.kill()
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process that is stuck in a driver may never go
            self._process.wait(5)
        self._log.close()


def serve(jobs: Mapping[str, Callable[..., Answer]]) -> None:
    """Answers each line of JSON, a job's name and its arguments, with one. Ends when its input does."""
    faulthandler.enable()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl+C is for the parent, which then ends this
    # Drivers and compilers may print, or read: they get neither end of the conversation.
    asked, answered = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    requests = queue.SimpleQueue[str]()

    def listen() -> None:
        for line in asked:
            requests.put(line)
        os._exit(0)  # even from under a kernel that never ends

    threading.Thread(target=listen, daemon=True).start()
    while True:
        job, *arguments = json.loads(requests.get())
        try:
            answer = jobs[job](*arguments)
        except (GraphError, RunError) as error:
            answer = {"failure": str(error)}
        except Exception:
            answer = {"failure": traceback.format_exc(-4).rstrip()}
        print(json.dumps(answer), file=answered, flush=True)
