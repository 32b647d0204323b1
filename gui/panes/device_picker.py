"""The choice of where to run: this machine's devices, and those on other machines that the user has named."""

import contextlib
from collections.abc import Sequence

from PySide6.QtCore import QEvent, Qt, Signal
from PySide6.QtGui import QKeyEvent
from PySide6.QtWidgets import QComboBox, QLineEdit, QWidget

from ikun.gui import state
from ikun.gui.widgets import as_html, guarded, row, tool_button
from ikun.gui.widgets.icons import icon
from ikun.model.errors import GraphError
from ikun.runtime.devices import Device, device_named
from ikun.runtime.remote.address import FORM
from ikun.runtime.worker.jobs import DeviceInfo

ANOTHER_MACHINE = "Another machine…"
_WIDEST = 260


class _AddressField(QLineEdit):
    dismissed = Signal()

    @guarded
    def event(self, event: QEvent) -> bool:
        if isinstance(event, QKeyEvent) and event.key() == Qt.Key.Key_Escape:
            event.accept()  # or the window's shortcut would take it
            if event.type() == QEvent.Type.KeyPress:
                self.dismissed.emit()
            return True
        return super().event(event)


class DevicePicker(QWidget):
    """Until the user chooses, it shows the device that the graph gets by default. No host is connected to here."""

    chosen = Signal()
    advised = Signal(str, str)  # what to say of the address that is being typed, and in what colour

    def __init__(self) -> None:
        super().__init__()
        self.is_chosen = False
        self._local: Sequence[DeviceInfo] = ()
        self._listed: dict[str, DeviceInfo] = {}
        self._current = self._best = ""
        self.box = QComboBox(toolTip="Where to run", minimumContentsLength=9)
        self.box.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.box.view().setMinimumWidth(_WIDEST)
        self.box.setMaximumWidth(_WIDEST)
        self.address = _AddressField(placeholderText=FORM, minimumWidth=_WIDEST, accessibleName="Address")
        self.forget = tool_button("trash", "Forget this machine", self._forget)
        self.setLayout(row(self.box, self.address, self.forget, margins=(0, 0)))
        self.box.activated.connect(self._activated)
        self.address.returnPressed.connect(self._add)
        self.address.dismissed.connect(lambda: self._choose(self._current, self.is_chosen))
        self.show_device("")

    @property
    def device(self) -> DeviceInfo | None:
        """None until this machine's are known."""
        return self._listed.get(self._current)

    def offer(self, local: Sequence[DeviceInfo], best: str) -> None:
        self._local, self._best = local, best
        self._fill()
        self.show_default()

    def show_default(self) -> None:
        if not self.is_chosen:
            self.show_device(self._best)

    def show_device(self, name: str) -> None:
        self._current = name
        self.box.setCurrentIndex(self.box.findData(name))
        self.address.hide()
        self.box.show()
        self.forget.setVisible(name.startswith("ssh:"))

    def _fill(self) -> None:
        far = [DeviceInfo(each.name, each.summary, None, each.is_fast) for each in _remembered()]
        devices = sorted([*self._local, *far], key=lambda device: device.lacks is not None)
        self._listed = {device.name: device for device in devices}
        self.box.clear()
        short = [device.name.partition("?")[0] for device in devices]
        for number, device in enumerate(devices):
            symbol = "circle-help" if device.lacks else "plug" if device in far else "cpu"
            title = short[number] if short.count(short[number]) == 1 else device.name
            self.box.addItem(icon(symbol), title.removeprefix("ssh://"), device.name)
            tip = f"{device.summary}\n{device.name}" if device in far else device.lacks or device.summary
            self.box.setItemData(number, as_html(tip), Qt.ItemDataRole.ToolTipRole)
        self.box.addItem(icon("plus"), ANOTHER_MACHINE)

    def _activated(self) -> None:
        if name := self.box.currentData():
            self._choose(name)
            return
        self.box.hide()
        self.forget.hide()
        self.address.setText(self._current if self._current.startswith("ssh:") else "")
        self.address.selectAll()
        self.address.show()
        self.address.setFocus()
        self.advised.emit(
            "Type a host that ssh logs in to with a key, and press Enter. To use a virtual environment there, "
            "end the address with ?python=~/venv/bin/python",
            "blue",
        )

    def finish_typing(self) -> bool:
        """Takes the address that is being typed, if one is. False if that is no address."""
        if not self.address.isHidden():
            self._add()
        return self.address.isHidden()

    def _add(self) -> None:
        text = self.address.text().strip().removeprefix("ssh://")
        place, mark, options = text.partition("?")
        name = f"ssh://{place if '/' in place else f'{place}/cuda'}{mark}{options}"
        try:
            device_named(name)
        except GraphError as error:
            self.advised.emit(str(error), "red")
            return
        state.remember_hosts([name, *state.hosts()])
        self._fill()
        self._choose(name)

    def _forget(self) -> None:
        state.remember_hosts(name for name in state.hosts() if name != self._current)
        self._fill()
        self._choose(self._best, by_user=False)

    def _choose(self, name: str, by_user: bool = True) -> None:
        self.is_chosen = by_user
        self.show_device(name)
        self.box.setFocus()
        self.chosen.emit()


def _remembered() -> list[Device]:
    found = []
    for name in state.hosts():
        with contextlib.suppress(GraphError):  # the file can be edited
            found.append(device_named(name))
    return found
