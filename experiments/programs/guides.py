"""Ten programs in the manner of their libraries' examples. They were measured once, and then guided rules."""

import jax
import jax.numpy as jnp
from jax import lax, random

from experiments.programs.building import Built, Tree, adam_step, floats, integers, normal, program, raw_key, uniform


@program()
def volatility_svi() -> Built:
    """NumPyro: 50 steps of variational inference on a stochastic volatility model."""
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer import SVI, Trace_ELBO, autoguide

    def model(returns: Tree) -> Tree:
        step = numpyro.sample("step", dist.Exponential(50.0))
        walk = numpyro.sample("walk", dist.GaussianRandomWalk(scale=step, num_steps=returns.shape[0]))
        freedom = numpyro.sample("freedom", dist.Exponential(0.1))
        numpyro.sample("returns", dist.StudentT(df=freedom, loc=0.0, scale=jnp.exp(walk)), obs=returns)

    returns = normal(2500, scale=0.8)
    svi = SVI(model, autoguide.AutoNormal(model), numpyro.optim.Adam(1e-2), Trace_ELBO(num_particles=4))

    def fit(state: Tree, returns: Tree) -> Tree:
        state, losses = lax.scan(lambda state, _: svi.update(state, returns), state, length=50)
        return svi.get_params(state), losses

    return fit, (svi.init(raw_key(), returns), returns)


@program()
def neural_ode() -> Built:
    """Diffrax: a training step of a neural ODE, through an adaptive Tsit5 solve."""
    import diffrax
    import equinox as eqx

    params, static = eqx.partition(eqx.nn.MLP(2, 2, 64, 2, jax.nn.softplus, key=raw_key()), eqx.is_array)

    def loss(params: Tree, times: Tree, paths: Tree) -> Tree:
        field = eqx.combine(params, static)

        def solve(start: Tree) -> Tree:
            return diffrax.diffeqsolve(
                diffrax.ODETerm(lambda t, y, _: field(y)),
                diffrax.Tsit5(),
                times[0],
                times[-1],
                0.1,
                start,
                saveat=diffrax.SaveAt(ts=times),
                stepsize_controller=diffrax.PIDController(1e-3, 1e-6),
                max_steps=256,
                throw=False,
            ).ys

        return ((jax.vmap(solve)(paths[:, 0]) - paths) ** 2).mean()

    step, state = adam_step(loss, params)
    return step, (params, state, jnp.linspace(0, 10, 100), normal(32, 100, 2, scale=0.5))


@program()
def diffusion_mixer() -> Built:
    """Equinox: a training step of a score-based diffusion model whose network is an MLP-Mixer."""
    import equinox as eqx

    width, patches, keys = 64, 49, iter(random.split(raw_key(), 10))

    def block() -> Tree:
        return (
            eqx.nn.LayerNorm((width, patches)),
            eqx.nn.MLP(patches, patches, 256, 1, key=next(keys)),
            eqx.nn.LayerNorm((patches, width)),
            eqx.nn.MLP(width, width, 256, 1, key=next(keys)),
        )

    layers = (
        eqx.nn.Conv2d(2, width, 4, 4, key=next(keys)),
        [block() for _ in range(3)],
        eqx.nn.ConvTranspose2d(width, 1, 4, 4, key=next(keys)),
    )
    params, static = eqx.partition(layers, eqx.is_array)

    def score(params: Tree, t: Tree, image: Tree) -> Tree:
        embed, blocks, restore = eqx.combine(params, static)
        x = embed(jnp.concatenate([image, jnp.full_like(image, t)])).reshape(width, patches)
        for norm_patches, mix_patches, norm_channels, mix_channels in blocks:
            x = (x + jax.vmap(mix_patches)(norm_patches(x))).T
            x = (x + jax.vmap(mix_channels)(norm_channels(x))).T
        return restore(x.reshape(width, 7, 7))

    def one(params: Tree, t: Tree, image: Tree, key: Tree) -> Tree:
        noise, spread = random.normal(key, image.shape), jnp.sqrt(jnp.maximum(1 - jnp.exp(-t), 1e-5))
        noisy = image * jnp.exp(-t / 2) + spread * noise
        return (1 - jnp.exp(-t)) * ((score(params, t / 10, noisy) + noise / spread) ** 2).mean()

    step, state = adam_step(
        lambda params, t, images, key: jax.vmap(one, (None, 0, 0, 0))(
            params, t, images, random.split(key, len(t))
        ).mean(),
        params,
    )
    return step, (params, state, uniform(0.1, 10, 32), normal(32, 1, 28, 28), raw_key(1))


@program()
def autoencoder() -> Built:
    """Flax: a training step of a variational autoencoder on binary images."""
    import flax.linen as nn

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x: Tree, key: Tree) -> Tree:
            hidden = nn.relu(nn.Dense(500)(x))
            mean, log_variance = nn.Dense(20)(hidden), nn.Dense(20)(hidden)
            latent = mean + jnp.exp(log_variance / 2) * random.normal(key, mean.shape)
            return nn.Dense(784)(nn.relu(nn.Dense(500)(latent))), mean, log_variance

    def loss(params: Tree, x: Tree, key: Tree) -> Tree:
        logits, mean, log_variance = Model().apply(params, x, key)
        surprise = -(x * nn.log_sigmoid(logits) + (1 - x) * nn.log_sigmoid(-logits)).sum(1)
        return (surprise - (1 + log_variance - mean**2 - jnp.exp(log_variance)).sum(1) / 2).mean()

    images = floats(integers(2, 128, 784))
    params = Model().init(raw_key(), images, raw_key())
    step, state = adam_step(loss, params)
    return step, (params, state, images, raw_key(1))


@program()
def spline_flow() -> Built:
    """FlowJAX: a training step of a masked autoregressive flow with rational-quadratic splines."""
    import equinox as eqx
    import paramax
    from flowjax import bijections, distributions, flows

    flow = flows.masked_autoregressive_flow(
        random.key(0),
        base_dist=distributions.Normal(jnp.zeros(4)),
        transformer=bijections.RationalQuadraticSpline(knots=8, interval=4),
    )
    params, static = eqx.partition(
        flow, eqx.is_inexact_array, is_leaf=lambda leaf: isinstance(leaf, paramax.NonTrainable)
    )
    step, state = adam_step(lambda params, x: -paramax.unwrap(eqx.combine(params, static)).log_prob(x).mean(), params)
    return step, (params, state, normal(256, 4))


@program(x64=True)
def sparse_gp() -> Built:
    """GPJax: the collapsed bound of a sparse Gaussian process, and its gradient."""
    import gpjax
    import paramax

    def bound(log_scales: Tree, inducing: Tree, x: Tree, y: Tree) -> Tree:
        length, variance, noise = jnp.exp(log_scales[:3]), jnp.exp(log_scales[3]), jnp.exp(log_scales[4])
        prior = gpjax.gps.Prior(
            kernel=gpjax.kernels.RBF(lengthscale=length, variance=variance), mean_function=gpjax.mean_functions.Zero()
        )
        posterior = prior * gpjax.likelihoods.Gaussian(obs_stddev=noise)
        family = gpjax.variational_families.CollapsedVariationalGaussian(posterior, inducing_inputs=inducing)
        return gpjax.objectives.collapsed_elbo(paramax.unwrap(family), gpjax.Dataset(x, y))

    return jax.value_and_grad(bound, (0, 1)), (normal(5, scale=0.2), normal(50, 3), normal(2500, 3), normal(2500, 1))


@program(x64=True)
def poisson_cg() -> Built:
    """Lineax: conjugate gradients on a diffusion equation with a varying coefficient, without a matrix."""
    import lineax

    def solve(log_absorption: Tree, source: Tree) -> Tree:
        def apply(u: Tree) -> Tree:
            padded = jnp.pad(u, 1)
            return (
                (4 + jnp.exp(log_absorption)) * u
                - padded[2:, 1:-1]
                - padded[:-2, 1:-1]
                - padded[1:-1, 2:]
                - padded[1:-1, :-2]
            )

        operator = lineax.FunctionLinearOperator(apply, source, lineax.positive_semidefinite_tag)
        return lineax.linear_solve(operator, source, lineax.CG(1e-8, 1e-8, max_steps=400), throw=False).value

    return solve, (normal(128, 128, mean=-4), normal(128, 128))


@program(x64=True)
def logistic_lbfgs() -> Built:
    """Optax: 15 steps of L-BFGS with its line search, on a multinomial logistic regression."""
    import optax

    def fit(params: Tree, x: Tree, y: Tree) -> Tree:
        def loss(params: Tree) -> Tree:
            logits = x @ params["weights"] + params["bias"]
            return (
                optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()
                + 1e-3 * (params["weights"] ** 2).sum()
            )

        optimizer, value_and_grad = optax.lbfgs(), optax.value_and_grad_from_state(loss)

        def step(carry: Tree, _: Tree) -> Tree:
            params, state = carry
            value, grad = value_and_grad(params, state=state)
            updates, state = optimizer.update(grad, state, params, value=value, grad=grad, value_fn=loss)
            return (optax.apply_updates(params, updates), state), value

        (params, _), values = lax.scan(step, (params, optimizer.init(params)), length=15)
        return params, values

    return fit, ({"weights": normal(40, 5, scale=0.3), "bias": normal(5)}, normal(4000, 40), integers(5, 4000))


@program(x64=True)
def lossy_cavity() -> Built:
    """Dynamiqs: the Lindblad equation of a driven, lossy Kerr oscillator, for a sweep of drives."""
    import dynamiqs as dq

    dq.set_precision("double")

    def simulate(drives: Tree, times: Tree) -> Tree:
        a = dq.destroy(24)
        hamiltonian = 0.1 * a.dag() @ a.dag() @ a @ a + drives[:, None, None] * (a + a.dag())
        result = dq.mesolve(
            hamiltonian,
            [0.5 * a],
            dq.coherent(24, 1.0),
            times,
            exp_ops=[a.dag() @ a],
            save_states=False,
            progress_meter=False,
        )
        return result.expects

    return simulate, (uniform(0.2, 1, 4), jnp.linspace(0, 2, 21))


@program(x64=True)
def pose_graph() -> Built:
    """jaxlie: 10 steps of gradient descent on the manifold, for a graph of poses in three dimensions."""
    import jaxlie

    poses, edges = 500, 1500

    def relax(tangents: Tree, measured: Tree, first: Tree, second: Tree) -> Tree:
        seen = jax.vmap(jaxlie.SE3.exp)(measured)

        def loss(graph: Tree) -> Tree:
            one, other = (jax.tree.map(lambda x, ends=ends: x[ends], graph) for ends in (first, second))
            return (jax.vmap(lambda a, b, m: (m.inverse() @ a.inverse() @ b).log())(one, other, seen) ** 2).sum()

        def step(graph: Tree, _: Tree) -> Tree:
            value, grad = jaxlie.manifold.value_and_grad(loss)(graph)
            return jaxlie.manifold.rplus(graph, -0.01 * grad), value

        return lax.scan(step, jax.vmap(jaxlie.SE3.exp)(tangents), length=10)

    return relax, (
        normal(poses, 6, scale=0.3),
        normal(edges, 6, scale=0.3),
        integers(poses, edges),
        integers(poses, edges),
    )
