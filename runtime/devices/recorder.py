"""Learns which entry points a call launches."""

from collections.abc import Callable
from typing import Any

from ikun.runtime.devices.host import DeviceHost


class Recorder:
    """Stands in for a host, and adds the name of each entry point that it launches to `entries`."""

    def __init__(self, host: DeviceHost, entries: set[str]) -> None:
        self._host, self.entries = host, entries

    def __getattr__(self, name: str) -> Any:
        return Recorder(self._host.cpu, self.entries) if name == "cpu" else getattr(self._host, name)

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._host.run(lambda _: function(self, *arguments))

    def launch(self, entry: str, *rest: Any) -> None:
        self.entries.add(entry)
        self._host.launch(entry, *rest)
