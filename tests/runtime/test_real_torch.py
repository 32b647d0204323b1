"""The `torch` bundle under PyTorch itself, where that is installed. CPU tensors are sent to the CUDA simulator."""

import numpy as np
import pytest

from ikun.emit import compile
from ikun.runtime import build, simulator
from tests.runtime.graphs import GRAPHS, SCALED, SCALED_BACKWARD, floats, without_records

torch = pytest.importorskip("torch")


def on_cpu(exported, graph, backward=None):
    module = vars(exported(graph, "torch", backward))

    class Simulated(module["TorchMpsHost"]):
        def __init__(self, source_graph):
            self.device, self.program = (
                torch.device("cpu"),
                simulator.Program(compile(source_graph, "cuda").source, "cuda"),
            )

        def table(self, key, data, dtype):
            return torch.frombuffer(bytearray(data), dtype=torch.uint8)

        def launch(self, entry, grid, block, buffers, info):
            arrays = [module["bytes_of"](buffer.detach()).numpy() for buffer in buffers]
            self.program.launch(entry, grid, block, arrays + [info] * bool(info))

    def run_on_cpu(prefix, source_graph):
        def kernel(*arguments):
            outputs = module[f"{prefix}cuda_call"](Simulated(source_graph), *arguments)
            fresh = [output for output in outputs.values() if not any(output is given for given in arguments)]
            return tuple(fresh) if len(fresh) > 1 else next(iter(fresh), None)

        module[f"{prefix}operator"].register_kernel("cpu", kernel)

    run_on_cpu("", graph)
    if backward:
        run_on_cpu("backward_", backward)
    return module


def tensors(name, size):
    inputs = {key: without_records(value) for key, value in sorted(GRAPHS[name][1](size).items())}
    return [torch.from_numpy(value) if isinstance(value, np.ndarray) else value for value in inputs.values()]


@pytest.mark.parametrize("name", ["elementwise", "fold", "filter", "repeat", "gather", "owned"])
def test_it_passes_opcheck_and_compiles_whole(name, exported):
    module = on_cpu(exported, GRAPHS[name][0])
    torch.library.opcheck(module["operator"], tuple(tensors(name, 40)))
    torch.compiler.reset()
    compiled = torch.compile(module["sample"], fullgraph=True, dynamic=True, backend="aot_eager")
    for size in (40, 17):
        want = build(GRAPHS[name][0], on="reference")(**GRAPHS[name][1](size))
        got = compiled(*tensors(name, size))
        for result, wanted in zip(got if len(want) > 1 else [got], want.values(), strict=True):
            torch.testing.assert_close(result, torch.from_numpy(wanted), rtol=1e-4, atol=1e-4)


def test_its_gradient_is_autograds(exported):
    module, x = on_cpu(exported, SCALED, SCALED_BACKWARD), torch.from_numpy(floats(9)).requires_grad_()
    torch.library.opcheck(module["operator"], (0.5, x))
    got, want = (torch.autograd.grad(y.sum(), x) for y in (module["sample"](0.5, x), torch.exp(0.5 * x)))
    torch.testing.assert_close(got, want)
