"""`ikun.from_torch`. `survey.py` and `operator_samples.py` try far more operators, each alone."""

import numpy as np
import pytest

import ikun
from ikun.model.editing.frames import frames_at

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402
from torch import nn  # noqa: E402

from tests.importing import layers  # noqa: E402


class Several(nn.Module):
    """Cases side by side, since each export has a cost of its own."""

    def __init__(self, codes):
        super().__init__()
        self.cases = nn.ModuleDict({name: layers.Then(code) for name, code in codes.items()})
        self.cases.update({name: code for name, code in codes.items() if isinstance(code, nn.Module)})

    def forward(self, inputs):
        return {name: case(*inputs[name]) for name, case in self.cases.items()}


def test_results_buffers_and_gradients_are_pytorchs():
    names = "Mish SELU transposed1d avg_pool1d adaptive1d group_norm_rows batch_norm1d norms logsumexp exclusive_scan "
    names += "cross_entropy embedding gathers promotion in_place frozen"
    cases = {name: case for name, case in layers.cases().items() if name in names.split()}
    inputs = {name: layers.examples(case[1:]) for name, case in cases.items()}
    layers.check(Several({name: case[0] for name, case in cases.items()}), [inputs])


def test_a_transformer_block_has_the_users_names_and_pytorchs_gradients():
    graph, _ = layers.check(layers.Block(), [torch.randn(3, 5, 16)])
    assert graph["q"].data["text"] == "qkv[..., :16].reshape(n, t, 2, -1).swapaxes(1, 2)"
    assert graph["norm1"].data["text"] == "layer_norm(x, weight, bias, 1e-05)" and "checked" not in graph


def types(graph):
    return {node.data["name"]: node.data["type"] for node in graph.nodes() if node.kind == "Symbol"}


def run(graph, **tensors):
    return ikun.build(graph, on="reference")(**tensors)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        self.decode = nn.Linear(4, 4, bias=False)
        self.decode.weight, self.shift = self.encode[0].weight, torch.ones(4)

    def forward(self, x, gain, axis=-1):
        code = self.encode(x)
        floor = torch.tensor(-0.25, device=x.device)
        return {"y": torch.max(self.decode(code) * gain, floor) + self.shift * torch.tensor(2), "total": code.sum(axis)}


def test_a_module_on_the_meta_device_gives_named_inputs_frames_and_open_sizes():
    with torch.device("meta"):
        graph, tensors = ikun.from_torch(Tied(), (torch.empty(1 << 20, 1 << 16, 4), 2.0, 0))
    assert types(graph) == {
        "x": "f32[n, t, 4]",
        "gain": "f32",
        "shift": "f32[4]",
        "encode_0_weight": "f32[4, 4]",
        "encode_0_bias": "f32[4]",
    }
    assert tensors.keys() == types(graph).keys()
    titles = [frame.text for frame in frames_at(graph, None)]
    assert sorted(titles) == ["decode: Linear", "encode.0: Linear", "encode.1: Tanh", "encode: Sequential"]
    assert graph["code"].data["text"] == "tanh(linear)"
    real, x = Tied(), torch.randn(1, 3, 4)
    got = run(
        graph, x=x, gain=3.0, shift=real.shift, encode_0_weight=real.decode.weight, encode_0_bias=real.encode[0].bias
    )
    for name, want in real(x, 3.0, 0).items():
        layers.assert_close(got[name], want, name)


def test_sizes_that_take_another_branch_stop_the_run():
    def scaled(x, power):
        return x * 2 if len(x.shape) and x.shape[0] != 1 and x.shape[0] < 9 and power > 0 else x

    graph, tensors = ikun.from_torch(scaled, (torch.ones(4), 2.0))
    assert list(tensors) == ["x"] and run(graph, x=torch.ones(2))["out"].tolist() == [2, 2]
    for length in 1, 9:
        with pytest.raises(ikun.RunError, match="imported for sizes with n != 1 and n < 9"):
            run(graph, x=torch.ones(length))


def test_dropout_draws_from_a_seed():
    graph, tensors = ikun.from_torch(lambda x: (F.dropout(x, 0.25), F.dropout(x, 0.25)), torch.ones(100, 100))
    first, second = run(graph, **tensors).values()
    later = run(graph, **tensors | {"seed": 1})["out_0"]
    assert np.unique(first).tolist() == pytest.approx([0, 4 / 3]) and first.mean() == pytest.approx(1, abs=0.02)
    assert [(first == other).mean() for other in (second, later)] == pytest.approx([0.625] * 2, abs=0.02)


def test_cond_and_a_changed_input():
    def function(x):
        x.add_(1)
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    graph, _ = ikun.from_torch(function, torch.zeros(3))
    got = run(graph, x=torch.tensor([-5.0, 1.0]))
    assert got["x"].tolist() == [-4, 2] and got["out"] == pytest.approx(np.cos([-4, 2]))


def test_a_custom_backward_is_not_dropped_in_silence():
    class Rounded(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.round())

    with pytest.warns(UserWarning, match="not its backward"):
        graph, _ = ikun.from_torch(lambda x: Rounded.apply(x), torch.ones(3))
    assert [node.data["text"] for node in graph.nodes() if node.kind == "Formula"] == ["round(x)"]


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (
            lambda x: torch.linalg.qr(x),
            r"test_from_torch.py, line \d+, in `.?lambda x: torch.linalg.qr.*aten.linalg_qr",
        ),
        (lambda x: x if x.sum() > 0 else -x, r"line \d+.*torch.where\(condition"),
        (lambda x: x @ x[:2], r"line \d+.*RuntimeError"),
        (lambda x, y: x, "missing a required argument: 'y'"),
        (nn.ReLU, "an instance"),
    ],
)
def test_what_cannot_be_imported_is_named(function, words):
    with pytest.raises(ikun.GraphError, match=words):
        ikun.from_torch(function, torch.ones(3, 3))
