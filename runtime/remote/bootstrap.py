"""What `ssh` runs on the far side: unpacks our code into a temporary folder, runs the server, and cleans up after it.

It is sent as text, and must parse in Python 3.6, so that it can say when one is too old.
"""

import sys

sys.path[:] = filter(None, sys.path)  # the user's own `random.py` in the home folder is not ours to import

OLDEST_PYTHON, OLDEST_NUMPY = (3, 11), 2
_OR_ANOTHER = "or end the address with ?python=PATH to name another, such as a virtual environment's"
_UPLOAD_SECONDS = 600


def _check_python() -> None:
    if sys.version_info < OLDEST_PYTHON:
        versions = sys.executable, sys.version.split()[0], ".".join(map(str, OLDEST_PYTHON)), _OR_ANOTHER
        sys.exit("{} is Python {}. Install {} or later there, {}".format(*versions))
    from importlib import metadata

    found = [each.version for each in metadata.distributions(name="numpy")]
    if not found or int(found[0].partition(".")[0]) < OLDEST_NUMPY:
        has = f"NumPy {found[0]}" if found else "no NumPy"
        sys.exit(
            f'its Python has {has}. Run there: {sys.executable} -m pip install "numpy>={OLDEST_NUMPY}", {_OR_ANOTHER}'
        )


def main(archive_size: int) -> None:
    import contextlib
    import io
    import os
    import signal
    import subprocess
    import tempfile
    import zipfile

    _check_python()
    signal.alarm(_UPLOAD_SECONDS)
    archive = zipfile.ZipFile(io.BytesIO(sys.stdin.buffer.read(archive_size)))
    signal.alarm(0)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit("Python was told to stop"))
    with tempfile.TemporaryDirectory(prefix="ikun-remote-", ignore_cleanup_errors=True) as folder:
        archive.extractall(folder)
        start = "import sys; sys.path.insert(0, sys.argv[1]); from ikun.runtime.remote.server import serve; serve()"
        command = [sys.executable, "-P", "-B", "-c", start, folder]
        server = subprocess.Popen(command, start_new_session=True, env={**os.environ, "TMPDIR": folder})
        try:
            status = server.wait()
        finally:
            with contextlib.suppress(OSError):
                os.killpg(server.pid, signal.SIGKILL)  # a compiler may still be running
    if status < 0:
        sys.exit("Python ended there with " + signal.Signals(-status).name)
    sys.exit(status)
