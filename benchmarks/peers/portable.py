"""What several libraries spell alike. `xp` is the library, and `pad(x, by)` repeats a picture's edges."""


def blur(pad, x):
    p = pad(x, 2)
    p = 0.0625 * (p[:, :-4] + p[:, 4:]) + 0.25 * (p[:, 1:-3] + p[:, 3:-1]) + 0.375 * p[:, 2:-2]
    return 0.0625 * (p[:-4] + p[4:]) + 0.25 * (p[1:-3] + p[3:-1]) + 0.375 * p[2:-2]


def heat_step(pad, u):
    p = pad(u, 1)
    return u + 0.2 * (p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * u)


def then(earlier, later):
    """Two steps of `y = a * y + b` as one."""
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


def orbit(xp, state, re, im):
    x, y, count = state
    inside = x * x + y * y <= 4
    return xp.where(inside, x * x - y * y + re, x), xp.where(inside, 2 * x * y + im[:, None], y), count + inside


def nbody(rsqrt, x, y, z, m):
    gaps = [axis - axis[:, None] for axis in (x, y, z)]
    r = rsqrt(gaps[0] * gaps[0] + gaps[1] * gaps[1] + gaps[2] * gaps[2] + 0.01)
    return tuple((m * r * r * r * gap).sum(1) for gap in gaps)


def particles(xp, state, dt):
    x, y, z, vx, vy, vz = (state[:, column] for column in range(6))
    vy = vy - 9.81 * dt
    return xp.stack([x + vx * dt, y + vy * dt, z + vz * dt, vx, vy, vz], 1)


def nearest_centre(points, centres):
    return ((points[:, None] - centres) ** 2).sum(2).argmin(1)
