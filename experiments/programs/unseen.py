"""Ten programs in the manner of their libraries' examples, chosen after our kernels were written. Half are in f64."""

import jax
import jax.numpy as jnp
from jax import lax, random

from experiments.programs.building import Built, Tree, adam_step, floats, integers, normal, program, raw_key, uniform


@program()
def unet_segmentation() -> Built:
    """Flax: a training step of a small U-Net with group normalisation."""
    import flax.linen as nn
    import optax

    def block(x: Tree, width: int) -> Tree:
        return nn.silu(nn.GroupNorm(4)(nn.Conv(width, (3, 3))(x)))

    class UNet(nn.Module):
        @nn.compact
        def __call__(self, x: Tree) -> Tree:
            fine = block(x, 16)
            coarse = block(block(nn.max_pool(fine, (2, 2), (2, 2)), 32), 32)
            joined = jnp.concatenate([nn.ConvTranspose(16, (2, 2), (2, 2))(coarse), fine], -1)
            return nn.Conv(5, (1, 1))(block(joined, 16))

    def loss(p: Tree, images: Tree, labels: Tree) -> Tree:
        return optax.softmax_cross_entropy_with_integer_labels(UNet().apply(p, images), labels).mean()

    images = normal(8, 32, 32, 3)
    step, state = adam_step(loss, params := UNet().init(raw_key(), images))
    return step, (params, state, images, integers(5, 8, 32, 32))


@program()
def vision_transformer() -> Built:
    """Flax: a vision transformer classifies a batch of small images."""
    import flax.linen as nn

    class Transformer(nn.Module):
        @nn.compact
        def __call__(self, images: Tree) -> Tree:
            x = nn.Conv(96, (4, 4), (4, 4))(images).reshape(len(images), -1, 96)
            x += self.param("places", nn.initializers.normal(0.02), x.shape[1:])
            for _ in range(4):
                x += nn.MultiHeadDotProductAttention(3)(nn.LayerNorm()(x))
                x += nn.Dense(96)(nn.gelu(nn.Dense(192)(nn.LayerNorm()(x))))
            return nn.Dense(10)(nn.LayerNorm()(x).mean(1))

    images = normal(16, 32, 32, 3)
    return Transformer().apply, (Transformer().init(raw_key(), images), images)


@program()
def distributional_dqn() -> Built:
    """RLax and Haiku: a learner's step of categorical double Q-learning."""
    import haiku as hk
    import rlax

    atoms = jnp.linspace(-10, 10, 51)
    net = hk.without_apply_rng(hk.transform(lambda x: hk.nets.MLP([128, 128, 6 * 51])(x).reshape(-1, 6, 51)))

    def loss(p: Tree, target: Tree, before: Tree, actions: Tree, rewards: Tree, after: Tree) -> Tree:
        values = (jax.nn.softmax(net.apply(p, after)) * atoms).sum(-1)
        errors = jax.vmap(rlax.categorical_double_q_learning, (None, 0, 0, 0, None, None, 0, 0))
        return errors(
            atoms, net.apply(p, before), actions, rewards, 0.99, atoms, net.apply(target, after), values
        ).mean()

    params, target = (net.init(raw_key(seed), normal(1, 24)) for seed in range(2))
    step, state = adam_step(loss, params)
    return step, (params, state, target, normal(256, 24), integers(6, 256), normal(256), normal(256, 24))


@program()
def bayesian_network() -> Built:
    """NumPyro: 20 steps of variational inference on a neural network with two hidden layers."""
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer import SVI, Trace_ELBO, autoguide

    def model(x: Tree, y: Tree) -> None:
        for layer, width in enumerate((32, 32, 1)):
            x = x @ numpyro.sample(f"w{layer}", dist.Normal().expand([x.shape[1], width]).to_event(2))
            x = jnp.tanh(x) if width > 1 else x[:, 0]
        with numpyro.plate("data", len(y)):
            numpyro.sample("y", dist.Normal(x, numpyro.sample("precision", dist.Gamma(3.0, 1.0)) ** -0.5), obs=y)

    svi, data = (
        SVI(model, autoguide.AutoNormal(model), numpyro.optim.SGD(1e-6), Trace_ELBO()),
        (normal(500, 3), normal(500)),
    )

    def fit(state: Tree, x: Tree, y: Tree) -> Tree:
        state, losses = lax.scan(lambda own, _: svi.update(own, x, y), state, None, 20)
        return svi.get_params(state), losses

    return fit, (svi.init(raw_key(), *data), *data)


@program()
def rating_factors() -> Built:
    """Optax: a training step of a recommender that factors a matrix of ratings."""

    def loss(p: Tree, users: Tree, items: Tree, ratings: Tree) -> Tree:
        guess = (p["users"][users] * p["items"][items]).sum(1) + p["of_user"][users] + p["of_item"][items]
        return ((guess - ratings) ** 2).mean()

    params = {"users": normal(6000, 32, scale=0.1), "items": normal(3700, 32, scale=0.1)}
    params |= {"of_user": normal(6000, scale=0.1), "of_item": normal(3700, scale=0.1)}
    step, state = adam_step(loss, params)
    return step, (params, state, integers(6000, 8192), integers(3700, 8192), uniform(1, 5, 8192))


@program(x64=True)
def noisy_oscillators() -> Built:
    """Diffrax: an ensemble of stochastic van der Pol oscillators, by Heun's method."""
    import diffrax

    def path(key: Tree, start: Tree) -> Tree:
        drift = diffrax.ODETerm(lambda t, y, _: jnp.stack([y[1], 2 * (1 - y[0] ** 2) * y[1] - y[0]]))
        motion = diffrax.VirtualBrownianTree(0.0, 2.0, 1e-2, (), key)
        terms = diffrax.MultiTerm(drift, diffrax.ControlTerm(lambda t, y, _: jnp.array([0.0, 0.3]) * y[0], motion))
        return diffrax.diffeqsolve(terms, diffrax.Heun(), 0.0, 2.0, 0.02, start, max_steps=128, throw=False).ys

    return jax.vmap(path), (random.split(raw_key(), 128), normal(128, 2))


@program(x64=True)
def langevin_poisson() -> Built:
    """BlackJAX: 16 chains of the Metropolis-adjusted Langevin algorithm on a Poisson regression."""
    import blackjax

    def chain(key: Tree, start: Tree, x: Tree, counts: Tree) -> Tree:
        def density(w: Tree) -> Tree:
            return jax.scipy.stats.poisson.logpmf(counts, jnp.exp(x @ w)).sum() - (w * w).sum() / 2

        sampler = blackjax.mala(density, 1e-4)

        def step(state: Tree, key: Tree) -> Tree:
            state, _ = sampler.step(key, state)
            return state, state.position

        return lax.scan(step, sampler.init(start), random.split(key, 100))[1]

    data = normal(600, 10, scale=0.3), floats(integers(5, 600))
    return jax.vmap(chain, (0, 0, None, None)), (random.split(raw_key(), 16), normal(16, 10, scale=0.1), *data)


@program(x64=True)
def shape_barycenter() -> Built:
    """OTT: the entropic barycenter of four histograms on a grid."""
    from ott.geometry import grid
    from ott.problems.linear.barycenter_problem import FixedBarycenterProblem
    from ott.solvers.linear.discrete_barycenter import FixedBarycenter

    def barycenter(masses: Tree) -> Tree:
        problem = FixedBarycenterProblem(grid.Grid(grid_size=(32, 32), epsilon=5e-3), masses / masses.sum(1)[:, None])
        return FixedBarycenter(min_iterations=20, max_iterations=20)(problem).histogram

    return barycenter, (uniform(0.01, 1, 4, 1024) ** 4,)


@program(x64=True)
def minimal_surface() -> Built:
    """Optimistix: 40 steps of nonlinear conjugate gradients on the area of a surface with a fixed rim."""
    import optimistix

    def area(inside: Tree, rim: Tree) -> Tree:
        z = rim.at[1:-1, 1:-1].set(inside)
        return jnp.sqrt(1 + jnp.diff(z, axis=0)[:, 1:] ** 2 + jnp.diff(z, axis=1)[1:] ** 2).sum()

    def relax(rim: Tree) -> Tree:
        solver = optimistix.NonlinearCG(1e-9, 1e-9)
        return optimistix.minimise(area, solver, rim[1:-1, 1:-1], rim, max_steps=40, throw=False).value

    return relax, (normal(128, 128, scale=0.3),)


@program(x64=True)
def soft_disks() -> Built:
    """JAX MD: 20 steps of dynamics at constant energy, for soft disks in a periodic box."""
    from jax_md import energy, simulate, space

    displacement, shift = space.periodic(18.0)
    start, advance = simulate.nve(energy.soft_sphere_pair(displacement), shift, 5e-3)

    def run(key: Tree, places: Tree) -> Tree:
        return lax.fori_loop(0, 20, lambda _, state: advance(state), start(key, places, kT=0.1)).position

    return run, (raw_key(), uniform(0, 18, 300, 2))
