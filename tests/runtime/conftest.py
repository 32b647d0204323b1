import importlib.util
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from ikun.emit.bundles import render_bundle, write_bundle
from ikun.runtime import DEVICES, nvrtc
from tests.runtime.stand_ins import libcuda


@pytest.fixture
def driver():
    if sys.platform != "linux" or not nvrtc.available():
        pytest.skip("the stand-in driver is for Linux, below cuda-bindings")
    if libcuda.has_real_driver():
        pytest.skip("there is a real driver")
    from ikun.emit.host.cuda import driver as cuda_driver

    with libcuda.Driver() as stand_in:
        yield stand_in
    cuda_driver.gpu.cache_clear()


@pytest.fixture
def stand_in(monkeypatch):
    """Gives a function that puts the stand-in of a library in its place, and returns it."""
    users = (
        "ikun.runtime.devices.cuda",
        "ikun.runtime.devices.metal",
        "ikun.emit.host.torch",
        "ikun.emit.host.cupy",
        "ikun.emit.host.metal.mlx",
    )

    def forget_its_users():
        for name in [name for name in sys.modules if name.startswith(users)]:
            del sys.modules[name]

    def install(name):
        spec = importlib.util.spec_from_file_location(
            name, Path(__file__).with_name("stand_ins") / f"{name.lower()}.py"
        )
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, name, module)
        spec.loader.exec_module(module)
        if name == "mlx":
            monkeypatch.setitem(sys.modules, "mlx", SimpleNamespace(core=module))
            monkeypatch.setitem(sys.modules, "mlx.core", module)
        if name == "Metal":
            monkeypatch.setitem(sys.modules, "objc", module.objc)
        return module

    forget_its_users()
    yield install
    forget_its_users()


@pytest.fixture(params=DEVICES)
def device(request):
    if reason := DEVICES[request.param].lacks():
        pytest.skip(reason)
    return request.param


@pytest.fixture
def exported(tmp_path, monkeypatch):
    """Gives a function that exports a graph, and imports the module. With `backward=None`, that has the derived one."""
    names = []

    def export(source_graph, kind, backward=False, **options):
        paths = write_bundle(render_bundle(source_graph, kind, backward, **options), tmp_path)
        assert "ikun." not in paths[0].read_text()
        names.append(paths[0].stem)
        importlib.invalidate_caches()
        return importlib.import_module(names[-1])

    monkeypatch.syspath_prepend(tmp_path)
    yield export
    for name in names:
        sys.modules.pop(name, None)
