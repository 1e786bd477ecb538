"""Ten more programs that were measured once, and then guided rules."""

import jax
import jax.numpy as jnp
from jax import lax, random

from experiments.programs.building import Built, Tree, adam_step, floats, integers, normal, program, raw_key, uniform


@program(x64=True)
def hmm_em() -> Built:
    """Dynamax: five rounds of expectation-maximisation for a hidden Markov model with Gaussian emissions."""
    from dynamax.hidden_markov_model import GaussianHMM

    model = GaussianHMM(6, 3)
    params, properties = model.initialize(
        raw_key(), emission_means=normal(6, 3), emission_covariances=jnp.tile(jnp.eye(3), (6, 1, 1))
    )

    def fit(params: Tree, emissions: Tree) -> Tree:
        def step(params: Tree, _: Tree) -> Tree:
            statistics, likelihoods = jax.vmap(lambda own: model.e_step(params, own))(emissions)
            state = model.initialize_m_step_state(params, properties)
            return model.m_step(params, properties, statistics, state)[0], likelihoods.sum()

        return lax.scan(step, params, length=5)

    return fit, (params, normal(8, 400, 3))


@program()
def gromov_wasserstein() -> Built:
    """OTT: the entropic Gromov-Wasserstein cost between point clouds of two and three dimensions."""
    from ott.geometry import pointcloud
    from ott.problems.quadratic import quadratic_problem
    from ott.solvers.linear import sinkhorn
    from ott.solvers.quadratic import gromov_wasserstein

    def align(x: Tree, y: Tree) -> Tree:
        solver = gromov_wasserstein.GromovWasserstein(
            sinkhorn.Sinkhorn(min_iterations=20, max_iterations=20), epsilon=5.0, min_iterations=5, max_iterations=5
        )
        result = solver(quadratic_problem.QuadraticProblem(pointcloud.PointCloud(x), pointcloud.PointCloud(y)))
        return result.reg_gw_cost, result.matrix

    return align, (normal(200, 2), normal(250, 3))


@program(x64=True)
def spiking_cell() -> Built:
    """Jaxley: a branched Hodgkin-Huxley neuron under a step current, for a batch of conductances."""
    import jaxley
    from jaxley.channels import HH

    cell = jaxley.Cell(jaxley.Branch(jaxley.Compartment(), ncomp=4), parents=[-1, 0, 0, 1, 1])
    cell.insert(HH())
    cell.branch(0).loc(0.0).stimulate(jaxley.step_current(1.0, 3.0, 0.1, 0.025, 5.0), verbose=False)
    cell.branch(0).loc(0.0).record(verbose=False)

    def simulate(conductance: Tree) -> Tree:
        return jaxley.integrate(cell, param_state=cell.data_set("HH_gNa", conductance, None), delta_t=0.025)

    return jax.vmap(simulate), (uniform(0.08, 0.16, 32),)


@program()
def evolved_policy() -> Built:
    """Evosax and gymnax: a generation of OpenES on a policy for the continuous mountain car."""
    import flax.linen as nn
    import gymnax
    import optax
    from evosax.algorithms import Open_ES

    env, config = gymnax.make("MountainCarContinuous-v0")
    policy = nn.Sequential([nn.Dense(32), nn.tanh, nn.Dense(32), nn.tanh, nn.Dense(1), nn.tanh])
    params = policy.init(raw_key(), normal(2))
    strategy = Open_ES(128, params, optimizer=optax.sgd(0.01))

    def episode(params: Tree, key: Tree) -> Tree:
        def act(carry: Tree, key: Tree) -> Tree:
            seen, state, reward, *_ = env.step(key, carry[1], policy.apply(params, carry[0]), config)
            return (seen.reshape(2), state), reward

        return -lax.scan(act, env.reset(key, config), random.split(key, 100))[1].sum()

    def generation(key: Tree, state: Tree, settings: Tree) -> Tree:
        ask, play, tell = random.split(key, 3)
        population, state = strategy.ask(ask, state, settings)
        scores = jax.vmap(episode)(population, random.split(play, 128))
        return strategy.tell(tell, population, scores, state, settings)[0].mean, scores

    return generation, (raw_key(1), strategy.init(raw_key(), params, strategy.default_params), strategy.default_params)


@program()
def augmentation() -> Built:
    """PIX: a random crop, flip, colour jitter, rotation and blur of a batch of images."""
    import dm_pix as pix

    def augment(key: Tree, image: Tree) -> Tree:
        keys = random.split(key, 7)
        image = pix.random_flip_left_right(keys[0], pix.random_crop(keys[1], image, (96, 96, 3)))
        image = pix.random_contrast(keys[2], pix.random_brightness(keys[3], image, 0.1), 0.8, 1.2).clip(0, 1)
        image = pix.random_saturation(keys[4], pix.random_hue(keys[5], image, 0.1), 0.8, 1.2)
        return pix.gaussian_blur(pix.rotate(image, random.uniform(keys[6], minval=-0.3, maxval=0.3)), 1.0, 5)

    return jax.vmap(augment), (random.split(raw_key(), 16), uniform(0, 1, 16, 112, 112, 3))


@program()
def graph_attention() -> Built:
    """Jraph: a training step of a graph attention network that classifies nodes."""
    import flax.linen as nn
    import jraph
    import optax

    nodes, edges = 2700, 10000

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x: Tree, senders: Tree, receivers: Tree) -> Tree:
            graph = jraph.GraphsTuple(x, None, receivers, senders, None, jnp.array([nodes]), jnp.array([edges]))

            def logit(sent: Tree, received: Tree, _: Tree) -> Tree:
                return nn.leaky_relu(nn.Dense(1)(jnp.concatenate([sent, received], 1)))

            for width in (64, 32):
                graph = jraph.GAT(nn.Dense(width), logit, nn.elu)(graph)
            return nn.Dense(7)(graph.nodes)

    batch = normal(nodes, 128), integers(nodes, edges), integers(nodes, edges)
    params = Net().init(raw_key(), *batch)
    step, state = adam_step(
        lambda params, y, *batch: optax.softmax_cross_entropy_with_integer_labels(
            Net().apply(params, *batch), y
        ).mean(),
        params,
    )
    return step, (params, state, integers(7, nodes), *batch)


@program()
def gru_classifier() -> Built:
    """Equinox: a training step of a GRU that classifies sequences."""
    import equinox as eqx
    import optax

    params = eqx.nn.GRUCell(8, 64, key=raw_key()), eqx.nn.Linear(64, 1, key=raw_key(1))

    def classify(params: Tree, sequence: Tree) -> Tree:
        cell, head = params
        return head(lax.scan(lambda hidden, x: (cell(x, hidden), None), jnp.zeros(64), sequence)[0])[0]

    step, state = adam_step(
        lambda params, x, y: optax.sigmoid_binary_cross_entropy(jax.vmap(classify, (None, 0))(params, x), y).mean(),
        params,
    )
    return step, (params, state, normal(32, 100, 8), floats(integers(2, 32)))


@program(x64=True)
def flame_front() -> Built:
    """Exponax: trajectories of the Kuramoto-Sivashinsky equation in one dimension."""
    import equinox as eqx
    import exponax

    stepper, static = eqx.partition(exponax.stepper.KuramotoSivashinskyConservative(1, 100.0, 200, 0.1), eqx.is_array)
    return (lambda stepper, u: jax.vmap(exponax.rollout(eqx.combine(stepper, static), 100))(u)), (
        stepper,
        normal(16, 1, 200),
    )


@program(x64=True)
def tempered_smc() -> Built:
    """BlackJAX: five steps of tempered sequential Monte Carlo with HMC moves, on a robust regression."""
    import blackjax
    from blackjax.smc import extend_params, resampling
    from jax.scipy import stats

    def sample(key: Tree, particles: Tree, x: Tree, y: Tree) -> Tree:
        moves = extend_params({"step_size": 1e-2, "inverse_mass_matrix": jnp.ones(6), "num_integration_steps": 5})
        smc = blackjax.tempered_smc(
            lambda w: stats.norm.logpdf(w).sum(),
            lambda w: stats.t.logpdf(y, 4.0, x @ w).sum(),
            blackjax.hmc.build_kernel(),
            blackjax.hmc.init,
            moves,
            resampling.systematic,
            2,
        )

        def step(state: Tree, scheduled: Tree) -> Tree:
            state, info = smc.step(scheduled[0], state, scheduled[1])
            return state, info.log_likelihood_increment

        return lax.scan(step, smc.init(particles), (random.split(key, 5), jnp.geomspace(0.01, 1, 5)))

    return sample, (raw_key(), normal(256, 6), normal(200, 6), normal(200))


@program(x64=True)
def stiff_kinetics() -> Built:
    """Diffrax: Robertson's stiff reactions by the implicit Kvaerno5 method, for an ensemble of rates."""
    import diffrax

    def field(t: Tree, y: Tree, rates: Tree) -> Tree:
        slow, fast, back = rates[0] * y[0], rates[1] * y[1] ** 2, rates[2] * y[1] * y[2]
        return jnp.stack([back - slow, slow - fast - back, fast])

    def solve(log_rates: Tree) -> Tree:
        return diffrax.diffeqsolve(
            diffrax.ODETerm(field),
            diffrax.Kvaerno5(),
            0.0,
            100.0,
            2e-4,
            floats([1, 0, 0]),
            jnp.exp(log_rates) * floats([0.04, 3e7, 1e4]),
            saveat=diffrax.SaveAt(ts=jnp.geomspace(1e-4, 99, 7)),
            stepsize_controller=diffrax.PIDController(1e-8, 1e-8),
            max_steps=512,
            throw=False,
        ).ys

    return jax.vmap(solve), (normal(64, 3, scale=0.2),)
