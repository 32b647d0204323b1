"""Why there is no estimate."""

from ikun.model.errors import RunError


class NotModelled(RunError):
    """The profiler refuses what it does not know, and never guesses."""

    def __init__(self, what: str) -> None:
        super().__init__(f"the profiler cannot estimate {what}")
