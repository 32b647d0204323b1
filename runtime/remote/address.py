"""`ssh://[user@]host[:port]/device[?python=PATH]`, and the command that reaches it."""

import re
import shlex
from dataclasses import dataclass

from ikun.model.errors import GraphError

FORM = "ssh://[user@]host[:port]/cuda"
_ADDRESS = re.compile(
    r"ssh://(?:(?P<user>[^/]*)@)?(?:\[(?P<ipv6>[0-9a-fA-F:.]+)\]|(?P<host>[^/:]*))(?::(?P<port>[^/]*))?"
    r"/(?P<device>[^?]+)(?:\?python=(?P<python>.+))?"
)
# A ProxyCommand hands the host and the user to a shell, so neither may hold anything that one acts on.
_PLAIN_NAME = re.compile(r"\w[\w.@+-]*", re.ASCII)
_OPTIONS = (
    # What scp also switches off, since a host's settings for logging in would upset a stream of data.
    "RequestTTY=no",
    "RemoteCommand=none",
    "ClearAllForwardings=yes",
    "ForwardX11=no",
    # A link that goes silent ends in half a minute.
    "ServerAliveInterval=10",
    "ServerAliveCountMax=2",
)


@dataclass(frozen=True)
class Address:
    """A Python on another machine."""

    host: str
    user: str | None = None
    port: int | None = None
    python: str = "python3"

    @property
    def login(self) -> str:
        """The command with which a user logs in."""
        return f"`ssh {f'-p {self.port} ' if self.port else ''}{f'{self.user}@' if self.user else ''}{self.host}`"

    def command(self, script: str) -> list[str]:
        """The arguments of `ssh` that run a line of Python there."""
        python = re.sub(r"^~/", "./", self.python)  # a login starts in the home folder
        arguments = [word for option in _OPTIONS for word in ("-o", option)]
        arguments += ["-l", self.user] if self.user else []
        arguments += ["-p", str(self.port)] if self.port else []
        return [*arguments, "--", self.host, f"exec {shlex.join([python, '-c', script])}"]


def parse(text: str) -> tuple[Address, str]:
    """The machine, and the name of the device on it."""

    def refused(why: str) -> GraphError:
        return GraphError(f"{text!r} is not a device's address: {why}.")

    found = _ADDRESS.fullmatch(text)
    if not found:
        raise refused(f"write {FORM}, and after it ?python=PATH to name the Python there")
    for part in ("user", "host"):
        if found[part] is not None and not _PLAIN_NAME.fullmatch(found[part]):
            raise refused(f"the {part} must start with a letter or a digit, and hold only those and . _ - + @")
    port, python = found["port"], found["python"] or Address.python
    if port is not None and not (re.fullmatch(r"[0-9]{1,5}", port) and 0 < int(port) < 1 << 16):
        raise refused("the port must be a number from 1 to 65535")
    if python.startswith("-") or not python.isprintable():
        raise refused("what follows ?python= must be a program's name or path")
    return Address(found["ipv6"] or found["host"], found["user"], int(port) if port else None, python), found["device"]
