"""The `ikun` command. Each subcommand imports what it needs when it runs, so that none pays for the others."""

import io
import signal
import sys
from collections.abc import Sequence
from pathlib import Path


def main(arguments: Sequence[str] | None = None) -> None:
    from ikun.cli.commands import app, names
    from ikun.cli.terminal import complain
    from ikun.model.errors import GraphError, RunError

    if arguments is None:
        arguments = sys.argv[1:]
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's own handler cannot stop a kernel
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
    if not arguments or (arguments[0] not in names() and _is_file_name(arguments[0])):
        arguments = ["edit", *arguments]
    try:
        app(list(arguments), prog_name="ikun")
    except (GraphError, RunError) as error:
        complain(f"error: {fault}" for fault in (error.diagnostics if isinstance(error, GraphError) else [error]))
        sys.exit(1)


def _is_file_name(word: str) -> bool:
    """Rather than an option, or a misspelt subcommand."""
    return not word.startswith("-") and (not word.isalpha() or Path(word).exists())
