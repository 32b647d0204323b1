"""What is the same along an outer axis is computed once for a run of planes."""

import numpy as np
import pytest

import ikun
from tests.lowering.kit import agrees, graph

TYPES = {"x": "f32[b, c, h, w]", "g": "i32[b, h, w, 2]", "f": "f32[3, h, w]", "p": "f32[h, 4]", "q": "f32[w, 4]"}
AT = "at = lambda i, n: clip((f32(i) + 0.5) / 2 - 0.5, 0.0, f32(n - 1))\n"
MIX = "mix = lambda f, p, n: f(i64(p)) * (1 - p + floor(p)) + f(min(i64(p) + 1, n - 1)) * (p - floor(p))\n"
WARP = "tabulate(lambda s, k, i, j: {}, b, c, h, w)"
FLOWED = "get_or(x, 0, s, k, i + i64(g[s, i, j, 0]) + {0}, j + i64(g[s, i, j, 1]) + {0})"
KERNELS = {
    "resampling": AT + MIX + "tabulate(lambda s, k, i, j: "
    "mix(lambda u: mix(lambda v: x[s, k, u, v], at(j, w), w), at(i, h), h), b, c, 2 * h, 2 * w)",
    "a middle axis": WARP.format(f"{FLOWED.format(0)} - {FLOWED.format(1)}"),
    "stacked planes": "d = lambda a, axis: np.roll(a, -1, axis) - np.roll(a, 1, axis)\n"
    "np.stack([d(f[2], 1) - d(f[1], 0), d(f[0], 1) - d(f[2], 0), d(f[1], 1) * d(f[0], 0)])",
    "all pairs": "max(p[:, None, 0], q[:, 0]) * min(p[:, None, 1], q[:, 1]) - (q[:, 2] - q[:, 3]) * p[:, None, 3]",
}


def subject(name):
    return graph(KERNELS[name], **TYPES)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.sweep
def test_a_thread_takes_a_run_of_planes(name):
    assert "each thread takes one place in" in ikun.compile(subject(name), "cuda").source
    agrees(subject(name), {"b": 2, "c": 9, "h": 11, "w": 13}, {"b": 1, "c": 0, "h": 0, "w": 3})


def test_a_check_that_all_planes_share_fails_only_if_there_is_a_plane():
    gather = graph(WARP.format("x[s, k, g[s, i, j, 0], g[s, i, j, 1]] + x[s, k, g[s, i, j, 1], j]"), **TYPES)
    assert "each thread takes one place in" in ikun.compile(gather, "cuda").source
    kernel, far = ikun.build(gather, on="cuda-sim"), np.full((1, 2, 2, 2), 2, np.int32)
    assert kernel(x=np.zeros((1, 0, 2, 2), np.float32), g=far)["out"].size == 0
    with pytest.raises(ikun.RunError, match="out of range"):
        kernel(x=np.zeros((1, 3, 2, 2), np.float32), g=far)
