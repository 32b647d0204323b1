"""Hosts that stand in for another, to watch a call."""

from collections.abc import Callable
from typing import Any

from ikun.runtime.calling.host import DeviceHost


class HostProxy:
    """Hands on whatever a subclass does not define."""

    def __init__(self, host: DeviceHost) -> None:
        self._host = host

    def __getattr__(self, name: str) -> Any:
        return getattr(self._host, name)


class Recorder(HostProxy):
    """Adds the name of each entry point that it launches to `entries`."""

    def __init__(self, host: DeviceHost, entries: set[str]) -> None:
        super().__init__(host)
        self.entries = entries

    @property
    def cpu(self) -> "Recorder":
        return Recorder(self._host.cpu, self.entries)

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._host.run(lambda _: function(self, *arguments))

    def launch(self, entry: str, *rest: Any) -> None:
        self.entries.add(entry)
        self._host.launch(entry, *rest)
