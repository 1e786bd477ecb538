"""Models, most of them from public libraries. They guided the choice of rules."""

import jax
import jax.numpy as jnp
from jax import lax

from experiments.programs.building import Built, Tree, integers, normal, program, raw_key, sized


def keras_infer(name: str, size: int, batch: int = 1, **kw: Tree) -> Built:
    import keras

    m = getattr(keras.applications, name)(weights=None, input_shape=(size, size, 3), classifier_activation=None, **kw)
    tv, nv = [v.value for v in m.trainable_variables], [v.value for v in m.non_trainable_variables]
    return lambda tv, nv, x: m.stateless_call(tv, nv, x, training=False)[0], (tv, nv, normal(batch, size, size, 3))


def xent(logits: Tree, y: Tree) -> Tree:
    return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(y, logits.shape[-1])).sum(-1).mean()


def flax_grad(m: Tree, x: Tree, y: Tree) -> Built:
    return jax.value_and_grad(lambda p, x, y: xent(m.apply(p, x), y)), (m.init(raw_key(), x), x, y)


def transformer(depth: int, width: int, heads: int, vocab: int = 0, causal: bool = False) -> Tree:
    import flax.linen as nn

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x: Tree) -> Tree:
            mask = nn.make_causal_mask(x) if causal else None
            if vocab:
                x = nn.Embed(vocab, width)(x)
            else:
                x = nn.Conv(width, (16, 16), (16, 16), padding="VALID")(x)
                x = x.reshape(x.shape[0], -1, width)
            x = x + self.param("pos", nn.initializers.normal(0.02), x.shape[1:])
            for _ in range(depth):
                x = x + nn.MultiHeadDotProductAttention(heads)(nn.LayerNorm()(x), mask=mask)
                x = x + nn.Dense(width)(nn.gelu(nn.Dense(4 * width)(nn.LayerNorm()(x))))
            x = nn.LayerNorm()(x)
            return nn.Dense(vocab)(x) if causal else nn.Dense(10)(x[:, 0])

    return Net()


def rnn(cell: Tree) -> Built:
    import flax.linen as nn

    net, batch = nn.Sequential([nn.RNN(cell), lambda h: h[:, -1], nn.Dense(10)]), sized(8, 512)
    return flax_grad(net, normal(batch, 64, 128), integers(10, batch))


@program()
def mobilenet_v2() -> Built:
    return keras_infer("MobileNetV2", 160, sized(1, 128))


@program()
def resnet50() -> Built:
    return keras_infer("ResNet50", 160, sized(1, 64))


@program()
def cnn_train() -> Built:
    import flax.linen as nn

    def pool(x: Tree) -> Tree:
        return nn.max_pool(x, (2, 2), (2, 2))

    m = nn.Sequential(
        [
            nn.Conv(32, (3, 3)),
            nn.relu,
            pool,
            nn.Conv(64, (3, 3)),
            nn.relu,
            pool,
            lambda x: x.reshape(x.shape[0], -1),
            nn.Dense(256),
            nn.relu,
            nn.Dense(10),
        ]
    )
    return flax_grad(m, normal(batch := sized(32, 2048), 28, 28, 1), integers(10, batch))


@program()
def gpt_train() -> Built:
    m, batch = transformer(4, sized(192, 384), 6, 4000, True), sized(2, 64)
    return flax_grad(m, integers(4000, batch, 128), integers(4000, batch, 128))


@program()
def bert_classify() -> Built:
    m, x = transformer(6, 256, 8, 8000), integers(8000, sized(2, 128), 128)
    return m.apply, (m.init(raw_key(), x), x)


@program()
def llama_decode() -> Built:
    d, h, kv, t, n = 512, 8, 2, sized(1024, 32768), 4

    def W(a: Tree, b: Tree) -> Tree:
        return normal(a, b, scale=a**-0.5)

    layers = [
        {
            "q": W(d, d),
            "k": W(d, 128),
            "v": W(d, 128),
            "o": W(d, d),
            "up": W(d, 1408),
            "gate": W(d, 1408),
            "down": W(1408, d),
            "n1": 1 + normal(d, scale=0.1),
            "n2": 1 + normal(d, scale=0.1),
            "K": normal(t, kv, 64),
            "V": normal(t, kv, 64),
        }
        for _ in range(n)
    ]

    def norm(x: Tree, g: Tree) -> Tree:
        return g * x * lax.rsqrt((x * x).mean() + 1e-5)

    def rope(x: Tree, pos: Tree) -> Tree:
        a = pos * 10000.0 ** (-jnp.arange(32) / 32)
        lo, hi = jnp.split(x, 2, -1)
        return jnp.concatenate([lo * jnp.cos(a) - hi * jnp.sin(a), lo * jnp.sin(a) + hi * jnp.cos(a)], -1)

    def step(layers: Tree, x: Tree, pos: Tree) -> Tree:
        new = []
        for p in layers:
            y = norm(x, p["n1"])
            q, k, v = (
                rope((y @ p["q"]).reshape(h, 64), pos),
                rope((y @ p["k"]).reshape(kv, 64), pos),
                (y @ p["v"]).reshape(kv, 64),
            )
            K, V = (jnp.repeat(p[c].at[pos].set(z), h // kv, 1) for c, z in (("K", k), ("V", v)))
            s = jnp.where(jnp.arange(t) <= pos, jnp.einsum("hd,thd->ht", q, K) / 8, -1e30)
            x = x + jnp.einsum("ht,thd->hd", jax.nn.softmax(s), V).ravel() @ p["o"]
            y = norm(x, p["n2"])
            x = x + (jax.nn.silu(y @ p["gate"]) * (y @ p["up"])) @ p["down"]
            new.append((k, v))
        return x, new

    return step, (layers, normal(d), jnp.int32(700))


@program()
def lstm_train() -> Built:
    import flax.linen as nn

    return rnn(nn.LSTMCell(128))


@program()
def nasrnn() -> Built:
    def run(ws: Tree, us: Tree, xs: Tree, h: Tree) -> Tree:
        acts = [
            jax.nn.sigmoid,
            jax.nn.relu,
            jax.nn.sigmoid,
            jax.nn.relu,
            jnp.tanh,
            jax.nn.sigmoid,
            jnp.tanh,
            jax.nn.sigmoid,
        ]
        for x in xs:
            t = [f(x @ w + h @ u) for f, w, u in zip(acts, ws, us, strict=False)]
            h = jnp.tanh(
                jnp.tanh(jnp.tanh(t[0] * t[1]) * jnp.tanh(t[2] + t[3]))
                * jnp.tanh(jnp.tanh(t[4] * t[5]) + jax.nn.sigmoid(t[6] + t[7]))
            )
        return h

    def W() -> Tree:
        return [normal(512, 512, scale=512**-0.5) for _ in range(8)]

    batch = sized(1, 1024)
    return run, (W(), W(), [normal(batch, 512) for _ in range(5)], normal(batch, 512))


@program()
def pinn_train() -> Built:
    import flax.linen as nn

    m = nn.Sequential([nn.Dense(64), jnp.tanh, nn.Dense(64), jnp.tanh, nn.Dense(64), jnp.tanh, nn.Dense(1)])

    def lap(p: Tree, x: Tree) -> Tree:
        return jnp.trace(jax.hessian(lambda x: m.apply(p, x)[0])(x))

    def loss(p: Tree, xs: Tree) -> Tree:
        return ((jax.vmap(lap, (None, 0))(p, xs) - jnp.sin(xs).prod(1)) ** 2).mean()

    return jax.value_and_grad(loss), (m.init(raw_key(), normal(3)), normal(sized(1024, 65536), 3))


@program()
def numpyro_mixture() -> Built:
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer.util import log_density

    def model(x: Tree) -> Tree:
        mu = numpyro.sample("mu", dist.Normal(0, 3).expand([12, 6]))
        s = numpyro.sample("s", dist.LogNormal(0, 1).expand([12, 6]))
        w = numpyro.sample("w", dist.Normal(0, 1).expand([12]))
        numpyro.sample("x", dist.MixtureSameFamily(dist.Categorical(logits=w), dist.Normal(mu, s).to_event(1)), obs=x)

    return jax.value_and_grad(lambda p, x: log_density(model, (x,), {}, p)[0]), (
        {"mu": normal(12, 6), "s": jnp.exp(normal(12, 6, scale=0.2)), "w": normal(12)},
        normal(sized(20000, 1_000_000), 6),
    )


@program()
def ott_sinkhorn() -> Built:
    from ott.geometry import pointcloud
    from ott.solvers import linear

    return (
        lambda x, y: (
            linear.solve(pointcloud.PointCloud(x, y, epsilon=0.5), min_iterations=20, max_iterations=20).reg_ot_cost
        ),
        (normal(sized(600, 6000), 3), normal(sized(700, 7000), 3)),
    )


@program()
def tinygp_fit() -> Built:
    from tinygp import GaussianProcess, kernels, transforms

    def f(p: Tree, X: Tree, y: Tree) -> Tree:
        return GaussianProcess(
            jnp.exp(p[0]) * transforms.Linear(jnp.exp(p[1:]), kernels.ExpSquared()), X, diag=0.3
        ).log_probability(y)

    return jax.value_and_grad(f), (normal(5, scale=0.2), normal(n := sized(500, 4000), 4), normal(n))


@program()
def jaxmd_forces() -> Built:
    from jax_md import energy, space

    side = sized(10, 20)
    disp, _ = space.periodic(11.0 * side / 10)
    grid = jnp.stack(jnp.meshgrid(*[jnp.arange(float(side)) * 1.1] * 3), -1).reshape(-1, 3)
    return jax.value_and_grad(energy.lennard_jones_pair(disp)), ((grid + normal(side**3, 3, scale=0.03)).astype("f4"),)


@program()
def cfd_step() -> Built:
    import jax_cfd.base as cfd

    shape = (sized(256, 1024),) * 2
    grid = cfd.grids.Grid(shape, domain=((0, 6.28), (0, 6.28)))
    bc = cfd.boundaries.periodic_boundary_conditions(2)
    step = cfd.equations.semi_implicit_navier_stokes(1.0, 1e-3, 1e-3, grid)

    def wrap(u: Tree, v: Tree) -> Tree:
        return cfd.initial_conditions.wrap_variables((u, v), grid, (bc, bc))

    return lambda u, v: [w.data for w in step(wrap(u, v))], (normal(*shape), normal(*shape))


@program()
def e3nn_product() -> Built:
    import e3nn_jax as e3nn

    def f(x: Tree, r: Tree) -> Tree:
        return e3nn.tensor_product(
            e3nn.IrrepsArray("16x0e+16x1o+16x2e", x), e3nn.spherical_harmonics("0e+1o+2e", r, True)
        ).array

    return f, (normal(edges := sized(2000, 100_000), 144), normal(edges, 3))


@program()
def pix_ssim() -> Built:
    import dm_pix

    return lambda a, b: dm_pix.ssim(jax.nn.sigmoid(a), jax.nn.sigmoid(a + 0.3 * b)), (
        normal(batch := sized(2, 128), 192, 192, 3),
        normal(batch, 192, 192, 3),
    )


@program()
def dynamax_hmm() -> Built:
    from dynamax.hidden_markov_model import hmm_smoother

    def f(a: Tree, ll: Tree) -> Tree:
        post = hmm_smoother(jnp.full(16, 1 / 16), jax.nn.softmax(a), ll)
        return post.marginal_loglik, post.smoothed_probs

    return jax.vmap(f, (None, 0)), (normal(16, 16), normal(sized(16, 1024), 500, 16))
