"""Loads a compiled source on a device of this machine."""

import importlib

from ikun.emit import Compiled
from ikun.model.errors import RunError
from ikun.model.fork_gate import delaying_forks
from ikun.runtime.calling.kernel import PlanKernel
from ikun.runtime.devices import DEVICES
from ikun.runtime.devices.choosing import SourceRefused
from ikun.runtime.toolchain import CompileError


@delaying_forks()
def load_here(compiled: Compiled, on: str) -> PlanKernel:
    """A device's module is imported only now, since it imports that device's libraries."""
    try:
        kernel: PlanKernel = importlib.import_module(f"ikun.runtime.devices.{DEVICES[on].usable().module}").load(
            compiled
        )
    except CompileError as error:
        raise SourceRefused(f"The {compiled.target} source does not compile:\n{error}") from None
    except OSError as error:
        raise RunError(f"cannot build for {on}: {error}") from None
    kernel.device = on
    return kernel
