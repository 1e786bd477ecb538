"""Ten programs in the manner of their libraries' examples. No rule was written with them in view."""

import jax
import jax.numpy as jnp
from jax import lax, random

from experiments.programs.building import Built, Tree, adam_step, floats, integers, normal, program, raw_key, uniform


@program(x64=True)
def transit_fit() -> Built:
    """Jaxoplanet: the misfit of a limb-darkened transit on an eccentric orbit, and its gradient."""
    from jaxoplanet.light_curves import limb_dark_light_curve
    from jaxoplanet.orbits.keplerian import Central, System

    def misfit(p: Tree, times: Tree, flux: Tree) -> Tree:
        system = System(Central()).add_body(
            period=p[0], radius=p[1], impact_param=p[2], eccentricity=p[3], omega_peri=p[4], time_transit=0.0
        )
        return ((limb_dark_light_curve(system, p[5:])(times)[:, 0] - flux) ** 2).sum()

    parameters = floats([3.5, 0.1, 0.4, 0.2, 0.7, 0.3, 0.2])
    return jax.value_and_grad(misfit), (parameters, jnp.linspace(-0.2, 0.2, 5000), normal(5000, scale=1e-3))


@program(x64=True)
def cubic_resampling() -> Built:
    """Interpax: a bicubic interpolant of a table, and its slope, at scattered points."""
    import interpax

    def resample(x: Tree, y: Tree, table: Tree, at_x: Tree, at_y: Tree) -> Tree:
        surface = interpax.Interpolator2D(x, y, table, method="cubic")
        return surface(at_x, at_y), surface(at_x, at_y, dx=1)

    grid = jnp.linspace(0, 1, 200), jnp.linspace(0, 2, 150)
    return resample, (*grid, normal(200, 150), uniform(0, 1, 20000), uniform(0, 2, 20000))


@program(x64=True)
def lasso_path() -> Built:
    """JAXopt: the lasso by accelerated proximal gradients, for a range of penalties."""
    import jaxopt

    def fit(penalty: Tree, x: Tree, y: Tree) -> Tree:
        solver = jaxopt.ProximalGradient(jaxopt.objective.least_squares, jaxopt.prox.prox_lasso, maxiter=50)
        return solver.run(jnp.zeros(x.shape[1]), penalty, (x, y)).params

    return jax.vmap(fit, (0, None, None)), (jnp.geomspace(1e-3, 0.1, 16), normal(400, 100), normal(400))


@program(x64=True)
def adaptive_quadrature() -> Built:
    """Quadax: damped oscillations, integrated by adaptive Gauss-Kronrod quadrature."""
    import quadax

    def integral(damping: Tree, frequency: Tree) -> Tree:
        def integrand(t: Tree) -> Tree:
            return jnp.exp(-damping * t) * jnp.cos(frequency * t) * jnp.log1p(t)

        return quadax.quadgk(integrand, floats([0, 10]), epsabs=1e-9, epsrel=1e-9)[0]

    return jax.vmap(integral), (uniform(0.1, 1, 128), uniform(1, 10, 128))


@program(x64=True)
def mixture_flow() -> Built:
    """Distrax and Haiku: a training step of an affine coupling flow over a mixture of Gaussians."""
    import distrax
    import haiku as hk

    def log_density(x: Tree) -> Tree:
        layers = [
            distrax.MaskedCoupling(
                jnp.arange(6) % 2 == layer % 2,
                hk.Sequential([hk.nets.MLP([64, 64, 12], activation=jnp.tanh), hk.Reshape((6, 2))]),
                lambda p: distrax.ScalarAffine(p[..., 0], log_scale=jnp.tanh(p[..., 1])),
            )
            for layer in range(4)
        ]
        means = hk.get_parameter("means", (8, 6), float, hk.initializers.RandomNormal())
        base = distrax.MixtureSameFamily(distrax.Categorical(jnp.zeros(8)), distrax.MultivariateNormalDiag(means))
        return distrax.Transformed(base, distrax.Inverse(distrax.Chain(layers))).log_prob(x)

    model, x = hk.without_apply_rng(hk.transform(log_density)), normal(512, 6)
    params = model.init(raw_key(), x)
    step, state = adam_step(lambda params, x: -model.apply(params, x).mean(), params)
    return step, (params, state, x)


@program()
def impala_learner() -> Built:
    """RLax and Haiku: a learner's step with V-trace, on frames of a small game."""
    import haiku as hk
    import rlax

    def heads(frames: Tree) -> Tree:
        torso = [hk.Conv2D(16, 3, padding="VALID"), jax.nn.relu, hk.Flatten(), hk.Linear(128), jax.nn.relu]
        hidden = hk.Sequential(torso)(frames)
        return hk.Linear(6)(hidden), hk.Linear(1)(hidden)[:, 0]

    net = hk.without_apply_rng(hk.transform(lambda frames: hk.BatchApply(heads)(frames)))

    def of_one(logits: Tree, values: Tree, behaviour: Tree, actions: Tree, rewards: Tree) -> Tree:
        ratios, ones = rlax.categorical_importance_sampling_ratios(logits[:-1], behaviour, actions), jnp.ones(20)
        trace = rlax.vtrace_td_error_and_advantage(values[:-1], values[1:], rewards, 0.99 * ones, ratios)
        policy = rlax.policy_gradient_loss(logits[:-1], actions, trace.pg_advantage, ones)
        return policy + 0.25 * (trace.errors**2).mean() + 0.01 * rlax.entropy_loss(logits[:-1], ones)

    frames = uniform(0, 1, 21, 16, 10, 10, 4)
    params = net.init(raw_key(), frames)
    step, state = adam_step(
        lambda params, frames, *rest: jax.vmap(of_one, 1)(*net.apply(params, frames), *rest).mean(), params
    )
    return step, (params, state, frames, normal(20, 16, 6), integers(6, 20, 16), normal(20, 16))


@program()
def quantised_autoencoder() -> Built:
    """Haiku: a training step of a VQ-VAE."""
    import haiku as hk

    def loss(images: Tree) -> Tree:
        down = [hk.Conv2D(32, 4, 2), jax.nn.relu, hk.Conv2D(64, 4, 2), jax.nn.relu, hk.Conv2D(32, 1)]
        up = [hk.Conv2D(64, 3), jax.nn.relu, hk.Conv2DTranspose(32, 4, 2), jax.nn.relu, hk.Conv2DTranspose(3, 4, 2)]
        codes = hk.nets.VectorQuantizer(32, 128, 0.25)(hk.Sequential(down)(images), is_training=True)
        return ((hk.Sequential(up)(codes["quantize"]) - images) ** 2).mean() + codes["loss"]

    model, images = hk.without_apply_rng(hk.transform(loss)), uniform(-0.5, 0.5, 16, 32, 32, 3)
    params = model.init(raw_key(), images)
    step, state = adam_step(model.apply, params)
    return step, (params, state, images)


@program()
def tree_search() -> Built:
    """Mctx: Gumbel MuZero's search with a small learned model."""
    import mctx

    def expand(params: Tree, _: Tree, action: Tree, state: Tree) -> Tree:
        state = jnp.tanh(state @ params[0] + params[1][action])
        out = state @ params[2]
        discount = jnp.full(len(out), 0.99)
        step = mctx.RecurrentFnOutput(reward=out[:, 0], discount=discount, prior_logits=out[:, 2:], value=out[:, 1])
        return step, state

    def search(params: Tree, key: Tree, state: Tree) -> Tree:
        out = state @ params[2]
        root = mctx.RootFnOutput(prior_logits=out[:, 2:], value=out[:, 1], embedding=state)
        policy = mctx.gumbel_muzero_policy(params, key, root, expand, 32)
        return policy.action, policy.action_weights

    return search, ((normal(32, 32, scale=0.2), normal(9, 32), normal(32, 11, scale=0.2)), raw_key(), normal(32, 32))


@program()
def board_playouts() -> Built:
    """Pgx: games of Connect Four between random players."""
    import pgx

    game = pgx.make("connect_four")

    def play(key: Tree) -> Tree:
        def move(state: Tree, key: Tree) -> Tree:
            state = game.step(state, random.categorical(key, jnp.where(state.legal_action_mask, 0.0, -1e9)))
            return state, state.rewards

        return lax.scan(move, game.init(key), random.split(key, 42))[1].sum(0)

    return jax.vmap(play), (random.split(raw_key(), 256),)


@program()
def cosmic_shear() -> Built:
    """JAX-COSMO: angular power spectra of weak lensing, between three bins of redshift."""
    import jax_cosmo as cosmo

    def spectra(matter: Tree, amplitude: Tree, multipoles: Tree) -> Tree:
        bins = [cosmo.redshift.smail_nz(1.0, 2.0, depth) for depth in (0.3, 0.5, 0.8)]
        universe = cosmo.Planck15(Omega_c=matter, sigma8=amplitude)
        return cosmo.angular_cl.angular_cl(universe, multipoles, [cosmo.probes.WeakLensing(bins)])

    return spectra, (floats(0.26), floats(0.8), jnp.logspace(1, 3, 50))
