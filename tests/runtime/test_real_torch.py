"""The `torch` bundle under PyTorch itself, where that is installed, on CPU tensors."""

import runpy

import numpy as np
import pytest

from ikun.runtime import build
from tests.runtime.graphs import FP8, GRAPHS, SCALED, SCALED_BACKWARD, VECTOR, floats, graph, without_records

torch = pytest.importorskip("torch")


def on_cpu(exported, forward, backward=False):
    return vars(exported(forward, "torch", backward))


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


def test_the_derived_gradient_trains_as_pytorch_does(exported, tmp_path):
    types = {"x": "f32[n, d]", "w": "f32[d, k]", "scale": "f32", "labels": "i64[n]"}
    outputs = {
        "loss": "mean(logsumexp(x @ w * scale) - take_along_axis(x @ w, labels[:, None], 1)[:, 0])",
        "count": "f32(n)",
    }
    module = on_cpu(exported, graph(types, outputs), backward=None)
    runpy.run_path(tmp_path / "test_sample_torch.py", run_name="__main__")
    x, labels = torch.from_numpy(floats(12, 5)), torch.arange(12) % 3

    def original(labels, scale, w, x):
        return 12, (torch.logsumexp(x @ w * scale, 1) - (x @ w)[range(12), labels]).mean()

    def losses(function, scale):
        w, found = torch.from_numpy(floats(5, 3)).requires_grad_(), []
        optimiser = torch.optim.SGD([w, *[scale] * torch.is_tensor(scale)], 0.1)
        for _ in range(4):
            optimiser.zero_grad()
            count, loss = function(labels, scale, w, x)
            (loss * count).backward()
            optimiser.step()
            found.append(loss.item())
        return found

    for function in eager_and_compiled(module["sample"]):
        for scale in lambda: 1.5, lambda: torch.tensor(1.5, requires_grad=True):
            assert losses(function, scale()) == pytest.approx(losses(original, scale()), rel=1e-4)
    assert torch.Tag.cudagraph_unsafe not in module["operator"]._opoverload.tags


def test_with_no_compiler_it_says_what_it_needs(exported, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    module = exported(SCALED, "torch")
    with pytest.raises(module.RunError, match="need GCC or Clang"):
        module.sample(0.5, torch.ones(3))


def eager_and_compiled(function):
    torch.compiler.reset()
    return function, torch.compile(function, fullgraph=True, backend="aot_eager")


def test_a_scalar_tensor_gets_its_gradient(exported):
    forward = graph({"a": "f32"} | VECTOR, {"y": "sum(a * x * x)"})
    backward = graph(
        {"a": "f32", "grad_y": "f32"} | VECTOR, {"grad_a": "grad_y * sum(x * x)", "grad_x": "2 * grad_y * a * x"}
    )
    sample, x = on_cpu(exported, forward, backward)["sample"], torch.from_numpy(floats(9)).requires_grad_()
    want = torch.autograd.grad((x.sum() * x * x).sum() + (2.5 * x * x).sum(), x)
    for loss in eager_and_compiled(lambda x: sample(x.sum(), x) + sample(2.5, x)):
        torch.testing.assert_close(torch.autograd.grad(loss(x), x), want)


def test_a_derivative_that_is_not_there_is_refused_and_never_zero(exported):
    module, x = on_cpu(exported, SCALED, SCALED_BACKWARD), torch.from_numpy(floats(9))
    a, sample = torch.tensor(0.5, requires_grad=True), module["sample"]
    with pytest.raises(module["RunError"], match=r"'a' requires grad.*grad_a"):
        sample(a, x)
    with torch.no_grad():
        torch.testing.assert_close(sample(a, x), torch.exp(0.5 * x))
    for forward_mode in (
        lambda: torch.func.jvp(lambda x: sample(0.5, x), (x,), (x,)),
        lambda: torch.func.jvp(lambda a: sample(a, x), (a.detach(),), (a.detach(),)),
        lambda: torch.func.jacfwd(torch.vmap(lambda x: sample(0.5, x)))(x.view(3, 3)),
    ):
        with pytest.raises(module["RunError"], match="forward-mode"):
            forward_mode()
    with torch.autograd.forward_ad.dual_level():
        sample(0.5, x)
        with pytest.raises(module["RunError"], match="forward-mode"):
            sample(0.5, torch.autograd.forward_ad.make_dual(x, x))


def test_an_update_in_place_is_not_taken_for_the_identity(exported):
    module, x = on_cpu(exported, GRAPHS["owned"][0]), torch.ones(3, requires_grad=True)
    for arguments in (x * 1, torch.ones(3)), (torch.ones(3), x):
        with pytest.raises(module["RunError"], match="in place has no gradient"):
            module["sample"](*arguments)


def test_an_output_whose_gradient_is_not_read_may_not_reach_the_loss(exported):
    backward = graph({"grad_y": "f32[n]", "grad_z": "f32[n]"}, {"grad_x": "2 * grad_y"})
    module = on_cpu(exported, graph(VECTOR, {"y": "2 * x", "z": "3 * x"}), backward)
    x = torch.ones(4, requires_grad=True)
    for function in eager_and_compiled(module["sample"]):
        assert torch.autograd.grad(function(x)[0].sum(), x)[0].tolist() == [2] * 4
        for loss in sum(function(x)).sum(), function(x)[1].sum():
            with pytest.raises(module["RunError"], match="does not read grad_z"):
                loss.backward()


def test_a_tensor_is_read_for_what_it_means(exported):
    sample = on_cpu(exported, graph(VECTOR | {"m": "bool[k]"}, {"y": "copy(x)", "z": "f32(m)"}))["sample"]
    mask = torch.tensor([255, 0, 2], dtype=torch.uint8).view(torch.bool)
    for x in torch.tensor([[1.0, -2.0, 3.0]])[:, 1], torch.tensor([1 + 2j]).conj().imag:
        assert [one.tolist() for one in sample(x=x, m=mask)] == [[-2], [1, 0, 1]]


@pytest.mark.filterwarnings("ignore:The PyTorch API")
def test_a_tensor_that_is_not_plain_memory_is_refused(exported):
    module, x = exported(SCALED, "torch"), torch.ones(3)
    host = module.TorchArrays()
    host.device = x.device
    for value in x.to_sparse(), torch.nested.nested_tensor([x]), torch.masked.masked_tensor(x, x > 0):
        with pytest.raises(module.RunError, match=r"dense tensor|plain tensor"):
            host.array("x", value, "float32")
    assert host.array("x", torch.nn.Parameter(x), "float32").data_ptr() == x.data_ptr()


def test_fp8_tensors(exported):
    module, q = on_cpu(exported, FP8), torch.tensor([1.0, -3.0, 0.25]).to(torch.float8_e4m3fn)
    out = module["sample"](q=q, s=2.0)
    assert (out.dtype, out.tolist()) == (torch.float8_e5m2, [2, -6, 0.5])


@pytest.mark.parametrize(("name", "waits"), [("elementwise", False), ("gather", False), ("filter", True)])
def test_an_operator_that_waits_is_kept_out_of_cuda_graphs(name, waits, exported):
    operator = exported(GRAPHS[name][0], "torch").operator._opoverload
    assert (torch.Tag.cudagraph_unsafe in operator.tags) == waits
