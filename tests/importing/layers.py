"""PyTorch code to import, and the comparison with PyTorch. `survey.py` runs each case; the tests run them in bulk."""

import copy
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import _pytree as pytree

import ikun
from ikun.model.importing.recording import output_names


class Then(nn.Module):
    """Some layers, and a function of them and the inputs."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function = function
        self.layers = nn.ModuleList(each for each in layers if isinstance(each, nn.Module))
        self.extra = nn.ParameterList(each for each in layers if isinstance(each, torch.Tensor))

    def forward(self, *inputs):
        return self.function(*self.layers, *self.extra, *inputs)


class Block(nn.Module):
    def __init__(self, width=16, heads=2):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.project = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        n, t, width = x.shape
        q, k, v = (part.view(n, t, self.heads, -1).transpose(1, 2) for part in self.qkv(self.norm1(x)).chunk(3, -1))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.project(mixed.transpose(1, 2).reshape(n, t, width))
        return x + self.mlp(self.norm2(x))


def classes(count, *shape):
    return torch.randint(count, shape)


def exclusive_scan(x):
    first = torch.zeros_like(x.select(1, 0).unsqueeze(1))
    return torch.cat((first, x), 1)[:-1].cumsum(1), torch.cat((first, x.narrow(1, 0, x.size(1) - 1).cumsum(1)), 1)


def written_attention(q, k, v):
    t = q.size(-2)
    scores = q @ k.transpose(-2, -1) * (1.0 / math.sqrt(k.size(-1)))
    return scores.masked_fill(torch.tril(torch.ones(t, t)) == 0, -math.inf).softmax(-1) @ v


def spatial_softmax(x):
    return x.view(*x.shape[:2], -1).softmax(2).view(x.shape)


def in_place(x):
    y = x.clone()
    y[:, 1:3] = 0.5
    y[0] *= 2
    y[y > 1] = 1
    y[:, ::2] += x[:, :1]
    return y.relu_()


def frozen(x):
    with torch.no_grad():
        scale = x.abs().mean()
    return x * scale + x.detach().sin() * x + x.data


ROWS, SERIES, IMAGES, VOLUMES = (5, 8), (3, 4, 11), (3, 4, 9, 10), (2, 4, 6, 7, 8)
S = nn.Sequential


def cases():
    """By name: the code, and its inputs or their shapes."""
    torch.manual_seed(0)
    activations = "ReLU LeakyReLU Sigmoid Tanh SiLU GELU SELU Hardsigmoid Softplus Softsign ELU Hardtanh Mish Hardswish"
    activations += " ReLU6 CELU LogSigmoid Tanhshrink Softshrink Hardshrink PReLU GLU"
    return {name: (getattr(nn, name)(), ROWS) for name in activations.split()} | {
        "gelu_tanh": (nn.GELU("tanh"), ROWS),
        "gelu_written": (lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.04 * x.pow(3.0)))), ROWS),
        "softplus_steep": (nn.Softplus(3, 2), ROWS),
        "softmax": (lambda x: (x.softmax(1), x.log_softmax(1), F.softmin(x, -1)), IMAGES),
        "matmul": (lambda a, b: torch.matmul(a, b), ROWS, (8, 3)),
        "matmul_transposed": (lambda a, b: (a.T @ b.T, torch.mm(b, a).t()), ROWS, (3, 5)),
        "matmul_triangular": (lambda a, b: (torch.triu(a @ b), torch.tril(a @ b, -1)), (6, 6), (6, 6)),
        "matmul_diagonal": (lambda a, b: (torch.diag(a) @ b, a.unsqueeze(1) * b), (5,), ROWS),
        "matmul_batched": (lambda a, b, c: (torch.bmm(a, b), a @ c), SERIES, (3, 11, 2), (11, 1)),
        "einsum": (lambda a, b: torch.einsum("bijl,lk->bijk", a, b), IMAGES, (10, 3)),
        "scalar": (lambda x, s: x * s, ROWS, 3.14),
        "linear": (S(nn.Linear(8, 6), nn.ReLU(inplace=True), nn.Linear(6, 2, bias=False)), ROWS),
        "bilinear": (Then(lambda f, x: f(x, x), nn.Bilinear(8, 8, 3)), ROWS),
        "addmm": (
            Then(lambda w, b, x: torch.addmm(b, x, w, beta=0.5, alpha=2), torch.randn(8, 3), torch.randn(3)),
            ROWS,
        ),
        "conv1d": (nn.Conv1d(4, 6, 3, stride=3, dilation=2), SERIES),
        "conv1d_same": (nn.Conv1d(4, 6, 4, padding="same"), SERIES),
        "conv2d": (nn.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=2), IMAGES),
        "conv2d_depthwise": (S(nn.Conv2d(4, 4, (3, 1), groups=4, bias=False), nn.Conv2d(4, 5, 1)), IMAGES),
        "conv2d_reflect": (nn.Conv2d(4, 2, 3, padding=1, padding_mode="reflect"), IMAGES),
        "conv3d": (nn.Conv3d(4, 3, (3, 2, 1), padding=1), VOLUMES),
        "transposed1d": (nn.ConvTranspose1d(4, 3, 3, stride=2, padding=1, dilation=2), SERIES),
        "transposed2d": (nn.ConvTranspose2d(4, 6, (3, 5), (2, 3), (1, 2), (1, 0), 2, dilation=(2, 1)), IMAGES),
        "transposed3d": (nn.ConvTranspose3d(4, 4, (3, 2, 3), 2, 1, output_padding=1, groups=2, bias=False), VOLUMES),
        "max_pool1d": (nn.MaxPool1d(4, 1, 2, dilation=3), SERIES),
        "max_pool2d": (nn.MaxPool2d(3, 2, 1, ceil_mode=True), IMAGES),
        "max_pool3d": (S(nn.MaxPool3d(2), nn.MaxPool3d(2)), (2, 3, 8, 9, 8)),
        "max_pool_rows": (lambda x: F.max_pool1d(x.unsqueeze(1), 2).squeeze(1).sum(1), ROWS),
        "avg_pool1d": (nn.AvgPool1d(4, 2, 1), SERIES),
        "avg_pool2d": (nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False), IMAGES),
        "avg_pool3d": (nn.AvgPool3d(3, 2, 1), VOLUMES),
        "adaptive_global": (S(nn.AdaptiveAvgPool3d((1, 1, 1)), nn.Flatten()), VOLUMES),
        "adaptive": (lambda x: (F.adaptive_avg_pool2d(x, (4, 5)), F.adaptive_max_pool2d(x, (2, None))), IMAGES),
        "adaptive1d": (lambda x: (F.adaptive_avg_pool1d(x, 1), F.adaptive_max_pool1d(x, 3)), SERIES),
        "pool_to_one": (Then(lambda b, x: F.max_pool2d(x, 8) + b, torch.randn(4, 2, 3)), IMAGES),
        "batch_norm1d": (S(nn.Linear(8, 6), nn.BatchNorm1d(6, momentum=0.3)), ROWS),
        "batch_norm2d": (S(nn.Conv2d(4, 3, 3), nn.BatchNorm2d(3)), IMAGES),
        "batch_norm3d": (S(nn.ConvTranspose3d(4, 2, 2, 2), nn.BatchNorm3d(2), nn.AvgPool3d(2)), VOLUMES),
        "batch_norm_eval": (nn.BatchNorm2d(4).eval(), IMAGES),
        "batch_norm_untracked": (nn.BatchNorm2d(4, affine=False, track_running_stats=False), IMAGES),
        "instance_norm": (S(nn.Conv2d(4, 3, 3), nn.InstanceNorm2d(3)), IMAGES),
        "instance_norm3d": (nn.InstanceNorm3d(4, affine=True), VOLUMES),
        "instance_norm_rows": (
            Then(lambda f, x: f(x.unsqueeze(1).unsqueeze(1)).squeeze(1), nn.InstanceNorm2d(1)),
            ROWS,
        ),
        "instance_norm_tracked": (nn.InstanceNorm2d(4, track_running_stats=True), IMAGES),
        "group_norm": (S(nn.Conv3d(4, 6, 3), nn.GroupNorm(2, 6)), VOLUMES),
        "group_norm_pooled": (S(nn.ConvTranspose2d(4, 6, 3, 2, 1), nn.MaxPool2d(2), nn.GroupNorm(3, 6)), IMAGES),
        "group_norm_rows": (S(nn.Linear(8, 12), nn.GroupNorm(3, 12), nn.Hardtanh()), ROWS),
        "layer_norm": (nn.LayerNorm((4, 9, 10)), IMAGES),
        "layer_norm_after_conv": (S(nn.ConvTranspose3d(4, 2, 4, 2, 1), nn.LayerNorm(16), nn.GELU()), VOLUMES),
        "rms_norm": (nn.RMSNorm(8), ROWS),
        "rms_written": (lambda x: x / torch.sqrt(torch.mean(x**2, 1, keepdim=True) + 1e-5), IMAGES),
        "norms": (lambda x: (x / torch.norm(x, p="fro"), x / x.norm(2, 1, True), x.norm(1, 0), x.norm(3)), ROWS),
        "normalize": (lambda x: F.normalize(x, dim=1), IMAGES),
        "local_response": (nn.LocalResponseNorm(2), IMAGES),
        "folds": (lambda x: (x.sum(1, True), x.mean((1, 2)), x.prod(1), x.max(1)[0], x.min(), x.amax((0, 2))), SERIES),
        "spreads": (lambda x: (x.var(1), x.std((0, 2), unbiased=False), *torch.var_mean(x)), SERIES),
        "arg_folds": (
            lambda x: (x.argmax(1), x.argmin(-1), x.min(2, keepdim=True), (x > 0).any(0), x.argmax()),
            SERIES,
        ),
        "logsumexp": (lambda x: (x.logsumexp(1, True).logsumexp(1, True), x.logsumexp((0, 2))), SERIES),
        "scans": (lambda x: (x.cumsum(1), x.cumprod(1), x.flip(1).cumsum(1).flip(1), x.logcumsumexp(0)), ROWS),
        "exclusive_scan": (exclusive_scan, ROWS),
        "masked_scan": (lambda x, mask: (x * mask).cumsum(1), ROWS, torch.rand(ROWS) < 0.5),
        "sorting": (lambda x: (x.sort(0), x.topk(3), x.argsort(descending=True), x.topk(2, 0, False)), ROWS),
        "clamps": (lambda x: (torch.min(x, torch.tensor(0.0, device=x.device)).clamp(0.0, 1.0), x.clamp(min=-1)), ROWS),
        "mse": (lambda a, b: (((a - b) ** 2).mean(), F.mse_loss(a, b), F.l1_loss(a, b)), ROWS, ROWS),
        "huber": (lambda a, b: (F.smooth_l1_loss(a, b), F.huber_loss(a, b, delta=0.5)), ROWS, ROWS),
        "cross_entropy": (lambda x, y: F.cross_entropy(x, y), ROWS, classes(8, 5)),
        "cross_entropy_options": (
            nn.CrossEntropyLoss(torch.rand(4), ignore_index=1, label_smoothing=0.1),
            IMAGES,
            classes(4, 3, 9, 10),
        ),
        "kl": (lambda a, b: F.kl_div(a.softmax(-1).log(), b.softmax(-1), reduction="batchmean"), ROWS, ROWS),
        "binary": (
            lambda a, b: (F.binary_cross_entropy_with_logits(a, b), F.binary_cross_entropy(a.sigmoid(), b.sigmoid())),
            ROWS,
            ROWS,
        ),
        "cosine": (lambda a, b: (1 - F.cosine_similarity(a, b, dim=1)).mean(), ROWS, ROWS),
        "triplet": (nn.TripletMarginLoss(), ROWS, ROWS, ROWS),
        "hinge": (lambda x, y: torch.clamp(1 - x * y, min=0).mean(), ROWS, (8,)),
        "attention": (
            lambda q, k, v: F.scaled_dot_product_attention(q, k, v),
            (2, 3, 5, 4),
            (2, 3, 6, 4),
            (2, 3, 6, 7),
        ),
        "attention_masked": (
            lambda q, k, mask: F.scaled_dot_product_attention(q, k, k, mask, scale=0.3, enable_gqa=True),
            (2, 4, 5, 3),
            (2, 2, 6, 3),
            torch.ones(5, 6, dtype=torch.bool).tril(-1),
        ),
        "attention_written": (written_attention, SERIES, SERIES, SERIES),
        "multihead": (Then(lambda f, x: f(x, x, x), nn.MultiheadAttention(8, 2)), (5, 3, 8)),
        "encoder": (nn.TransformerEncoderLayer(8, 2, 12, dropout=0.0, batch_first=True), (3, 5, 8)),
        "block": (Block(), (3, 5, 16)),
        "embedding": (nn.Embedding(7, 4, padding_idx=2), classes(7, 3, 6)),
        "dropout_eval": (S(nn.Dropout(0.3), nn.Dropout2d()).eval(), IMAGES),
        "views": (
            lambda x: (
                x.permute(2, 0, 1).reshape(-1, 4),
                x.roll(2, 1),
                x.repeat(2, 1, 1),
                x[:, 1, -3:],
                x[..., None].expand(-1, -1, -1, 2),
            ),
            SERIES,
        ),
        "pieces": (lambda x: (*x.split(3, 1), x.chunk(2, 0)[0], torch.stack([x, -x], 1)), (6, 8)),
        "few_chunks": (lambda x: (torch.cat([part * k for k, part in enumerate(x.chunk(4))]), *x.chunk(3, 1)), ROWS),
        "zero_norm": (lambda x: (F.normalize(x * 0), (x * 0).norm(dim=1), (x * 0).std(0)), ROWS),
        "padding": (
            lambda x: (
                F.pad(x, (1, 2, 0, -1), value=3),
                F.pad(x, (2, 1, 1, 1), "replicate"),
                F.pad(x, (1, 1, 2, 0), "circular"),
            ),
            IMAGES,
        ),
        "resize": (
            lambda x: (
                F.interpolate(x, scale_factor=2),
                F.interpolate(x, (5, 7), mode="bilinear"),
                F.pixel_shuffle(x, 2),
            ),
            IMAGES,
        ),
        "gathers": (
            lambda x, i: (
                x[i],
                x.gather(0, i[:, None].expand(-1, 8)),
                x.index_select(1, i),
                x.index_add(0, i, x[:4]),
                F.one_hot(i, 5),
            ),
            ROWS,
            classes(5, 4),
        ),
        "promotion": (
            lambda x, i: (x + i, i / 2, i * 0.5, i.sum(), (x > 0) + i, x.half() * 1e-6, i // 2, x.to(torch.int32)),
            ROWS,
            classes(5, 8).int(),
        ),
        "spatial_softmax": (
            Then(lambda conv, x: spatial_softmax(F.avg_pool3d(conv(x), 2)), nn.Conv3d(4, 3, 2)),
            VOLUMES,
        ),
        "scalar_weights": (Then(lambda a, b, x: torch.min(x * a, b) - b, torch.tensor(2.0), torch.tensor(0.5)), ROWS),
        "detached_residual": (Then(lambda f, x: f(x).mean(1, True) + x.clone().detach(), nn.Linear(8, 8)), ROWS),
        "outer_broadcast": (Then(lambda b, x: x.min(1, True)[0] + b, torch.randn(1, 8, 1, 1)), ROWS),
        "saturated": (lambda x: F.max_pool2d(F.hardtanh(9 * x), 2).amax(1) + (9 * x).relu().min(1)[0].mean(), IMAGES),
        "large": (
            lambda x: (
                F.mish(99 * x),
                F.softplus(99 * x),
                F.elu(99 * x),
                (99 * x).logsumexp(1),
                F.gelu(99 * x),
                F.silu(99 * x),
            ),
            ROWS,
        ),
        "in_place": (in_place, ROWS),
        "frozen": (frozen, ROWS),
        "recurrent": (nn.GRU(8, 3), (2, 3, 8)),
    }


def examples(inputs):
    return [torch.randn(each) if isinstance(each, tuple) else each for each in inputs]


def largest(tensor):
    return tensor.double().nan_to_num(0, 0, 0).abs().max().item() if tensor.numel() else 0.0


def assert_close(got, want, name, scale=1.0):
    want = want.detach()
    assert got.shape == want.shape and got.dtype.name == str(want.dtype).removeprefix("torch."), name
    tolerance = 2e-4 if want.itemsize > 2 else 2e-2
    scale = max(scale, largest(want))
    np.testing.assert_allclose(got.astype(float), want.double(), tolerance, tolerance * scale / 10, err_msg=name)


def check(code, args, on="reference", gradients=True):
    """Imports the code, and compares its results, its changed buffers and its gradients with PyTorch's."""
    code = copy.deepcopy(code)
    args = pytree.tree_map_only(
        torch.Tensor, lambda x: x.clone().requires_grad_(gradients and x.is_floating_point()), args
    )
    graph, tensors = ikun.from_torch(code, args)
    inputs = {name: tensor.detach().clone() for name, tensor in tensors.items()}
    got = ikun.build(graph, on=on)(**inputs)
    want = output_names(code(*args))
    changed = {
        name: tensors[name] for name in tensors if (tensors[name].nan_to_num() != inputs[name].nan_to_num()).any()
    }
    assert want.keys() | changed.keys() <= got.keys() <= want.keys() | tensors.keys()
    for name, value in (want | changed).items():
        assert_close(got[name], value, name)
    wanted = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
    if not (gradients and any(value.requires_grad for value in want.values())):
        return graph, None
    seeds = {name: torch.randn_like(value) for name, value in want.items() if value.is_floating_point()}
    loss = sum((want[name] * seed).sum() for name, seed in seeds.items())
    backward = ikun.grad(graph, list(wanted))
    kernel = ikun.build(backward, on=on)
    known = {f"grad_{name}": np.zeros_like(value) for name, value in got.items()}
    known |= got | inputs | {f"grad_{name}": seed for name, seed in seeds.items()}
    found = kernel(**{each.name: known[each.name] for each in kernel.signature.inputs})
    gradients = torch.autograd.grad(loss, list(wanted.values()), materialize_grads=True)
    # The bias before a norm has the gradient 0, and gets the rounding errors of sums as large as the others.
    for name, gradient in zip(wanted, gradients):
        assert_close(found[f"grad_{name}"], gradient, f"grad_{name}", max(1.0, *map(largest, gradients)))
    return graph, backward
