"""Ordinary programs of the kinds that JAX users run on CPUs, chosen and sized before their results were known."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random

from experiments.programs.building import (
    Built,
    Tree,
    adam_step,
    floats,
    integers,
    normal,
    program,
    raw_key,
    sized,
    uniform,
)


@program()
def hmc_regression() -> Built:
    """blackjax HMC, several chains, on a numpyro varying-intercept, varying-slope logistic regression."""
    import blackjax
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer.util import potential_energy

    n, d, groups, chains = sized(3000, 30000), 12, 60, sized(4, 64)

    def model(X: Tree, g: Tree, y: Tree) -> Tree:
        beta = numpyro.sample("beta", dist.Normal(0, 1).expand([d]))
        tau = numpyro.sample("tau", dist.HalfNormal(1).expand([2]))
        z = numpyro.sample("z", dist.Normal(0, 1).expand([groups, 2]))
        u = z * tau
        numpyro.sample("y", dist.Bernoulli(logits=X @ beta + u[g, 0] + u[g, 1] * X[:, 0]), obs=y)

    def chain(key: Tree, q: Tree, X: Tree, g: Tree, y: Tree) -> Tree:
        hmc = blackjax.hmc(lambda q: -potential_energy(model, (X, g, y), {}, q), 2e-3, jnp.ones(d + 2 + 2 * groups), 16)

        def step(state: Tree, key: Tree) -> Tree:
            state, _ = hmc.step(key, state)
            return state, (state.position, state.logdensity)

        return lax.scan(step, hmc.init(q), random.split(key, 4))[1]

    q = {
        "beta": normal(chains, d, scale=0.05),
        "tau": normal(chains, 2, scale=0.1, mean=-1),
        "z": normal(chains, groups, 2, scale=0.5),
    }
    return jax.vmap(chain, (0, 0, None, None, None)), (
        random.split(raw_key(), chains),
        q,
        normal(n, d),
        integers(groups, n),
        integers(2, n),
    )


@program()
def kalman_smoother() -> Built:
    """dynamax extended Kalman smoother: many range-and-bearing tracks."""
    from dynamax.nonlinear_gaussian_ssm import ParamsNLGSSM, extended_kalman_smoother

    def move(x: Tree) -> Tree:
        return jnp.array([x[0] + 0.1 * x[2], x[1] + 0.1 * x[3], 0.99 * x[2] - 0.02 * x[3], 0.99 * x[3] + 0.02 * x[2]])

    def see(x: Tree) -> Tree:
        return jnp.array([jnp.hypot(x[0], x[1]), jnp.arctan2(x[1], x[0])])

    def f(m0: Tree, Q: Tree, S: Tree, y: Tree) -> Tree:
        post = extended_kalman_smoother(
            ParamsNLGSSM(m0, jnp.eye(4), move, Q, see, S), y * jnp.array([0.3, 0.03]) + jnp.array([14.0, 0.8])
        )
        return post.marginal_loglik, post.smoothed_means, post.smoothed_covariances

    return jax.vmap(f, (None, None, None, 0)), (
        floats([10, 10, 0, 0]),
        0.01 * jnp.eye(4),
        jnp.diag(floats([0.1, 0.001])),
        normal(sized(64, 8192), 150, 2),
    )


@program(x64=True)
def gp_time_series() -> Built:
    """tinygp quasiseparable time-series likelihood and its gradient."""
    from tinygp import GaussianProcess
    from tinygp.kernels import quasisep

    def f(p: Tree, t: Tree, y: Tree) -> Tree:
        s = jnp.exp(p)
        kernel = quasisep.Matern52(scale=s[0], sigma=s[1]) + quasisep.Matern32(scale=5 * s[2], sigma=s[3])
        return GaussianProcess(kernel, t, diag=0.3 * s[4], mean=p[5], assume_sorted=True).log_probability(y)

    return jax.value_and_grad(f), (normal(6, scale=0.2), jnp.sort(uniform(0, 400, 4000)), normal(4000))


@program()
def sinkhorn_divergence() -> Built:
    """ott Sinkhorn divergence and its gradient in the points."""
    from ott.geometry import pointcloud
    from ott.tools.sinkhorn_divergence import sinkhorn_divergence

    def f(x: Tree, y: Tree) -> Tree:
        return sinkhorn_divergence(
            pointcloud.PointCloud, x, y, epsilon=2.0, solve_kwargs={"min_iterations": 20, "max_iterations": 20}
        )[0]

    return jax.value_and_grad(f), (normal(sized(384, 6144), 16), normal(sized(448, 7168), 16, mean=0.5))


@program(x64=True)
def epidemic_ode() -> Built:
    """diffrax adaptive Dopri5 on an age-structured SEIR model, for an ensemble of parameters."""
    import diffrax

    def field(t: Tree, y: Tree, args: Tree) -> Tree:
        (s, e, i, _r), (rate, contact) = y, args
        new = rate[0] * (1 + 0.2 * jnp.cos(t / 8)) * s * (contact @ i)
        return -new, new - rate[1] * e, rate[1] * e - rate[2] * i, rate[2] * i

    def f(log_rate: Tree, contact: Tree, i0: Tree) -> Tree:
        return diffrax.diffeqsolve(
            diffrax.ODETerm(field),
            diffrax.Dopri5(),
            0.0,
            100.0,
            0.1,
            (1 - i0, 0 * i0, i0, 0 * i0),
            (jnp.exp(log_rate) * jnp.array([0.5, 0.3, 0.15]), contact),
            saveat=diffrax.SaveAt(ts=jnp.linspace(0, 100, 25)),
            stepsize_controller=diffrax.PIDController(1e-7, 1e-9),
            max_steps=512,
            throw=False,
        ).ys

    return jax.vmap(f, (0, None, None)), (
        normal(sized(128, 16384), 3, scale=0.2),
        uniform(0, 0.25, 8, 8),
        uniform(0.001, 0.01, 8),
    )


@program()
def spectral_flow() -> Built:
    """exponax pseudo-spectral 2-D Navier-Stokes, ETDRK2."""
    import equinox as eqx
    import exponax as ex

    side = sized(128, 512)
    stepper, static = eqx.partition(ex.stepper.NavierStokesVorticity(2, 2 * np.pi, side, 0.01), eqx.is_array)
    return lambda stepper, w: ex.repeat(eqx.combine(stepper, static), 20)(w), (stepper, normal(1, side, side))


@program(x64=True)
def curve_fits() -> Built:
    """optimistix Levenberg-Marquardt: fit a peak on a sloping baseline to each of many spectra."""
    import optimistix as optx

    def curve(p: Tree, t: Tree) -> Tree:
        return p[0] * jnp.exp(-0.5 * ((t - p[1]) / p[2]) ** 2) + p[3] + p[4] * t

    def f(truth: Tree, noise: Tree, t: Tree) -> Tree:
        fit = optx.least_squares(
            lambda p, y: curve(p, t) - y,
            optx.LevenbergMarquardt(1e-6, 1e-6),
            jnp.array([1.5, 0, 1.2, 0, 0]),
            curve(truth, t) + noise,
            max_steps=12,
            throw=False,
        )
        return fit.value

    return jax.vmap(f, (0, 0, None)), (
        floats([2, 0, 1, 0.5, 0.1]) + normal(spectra := sized(128, 2048), 5, scale=0.1),
        normal(spectra, 100, scale=0.05),
        jnp.linspace(-5, 5, 100),
    )


@program()
def ppo_pendulum() -> Built:
    """gymnax Pendulum rollouts, GAE and a PPO epoch of four minibatches."""
    import flax.linen as nn
    import gymnax

    env, config = gymnax.make("Pendulum-v1")
    envs, steps = sized(64, 8192), 32

    class Agent(nn.Module):
        @nn.compact
        def __call__(self, x: Tree) -> Tree:
            def mlp() -> Tree:
                return nn.Dense(1)(nn.tanh(nn.Dense(64)(nn.tanh(nn.Dense(64)(x)))))

            return mlp(), self.param("log_std", nn.initializers.zeros, (1,)), mlp()[..., 0]

    net = Agent()

    def logp(a: Tree, mean: Tree, log_std: Tree) -> Tree:
        return jax.scipy.stats.norm.logpdf(a, mean, jnp.exp(log_std)).sum(-1)

    def loss(p: Tree, obs: Tree, action: Tree, old: Tree, advantage: Tree, target: Tree) -> Tree:
        mean, log_std, value = net.apply(p, obs)
        ratio, advantage = (
            jnp.exp(logp(action, mean, log_std) - old),
            (advantage - advantage.mean()) / (advantage.std() + 1e-8),
        )
        return (
            -jnp.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage).mean()
            + 0.25 * ((value - target) ** 2).mean()
            - 0.01 * log_std.sum()
        )

    params = net.init(raw_key(), normal(3))
    update, state = adam_step(loss, params, 3e-4)

    def f(p: Tree, state: Tree, key: Tree) -> Tree:
        k0, k1, k2 = random.split(key, 3)

        def act(carry: Tree, key: Tree) -> Tree:
            (obs, s), (ka, ks) = carry, random.split(key)
            mean, log_std, value = net.apply(p, obs)
            action = mean + jnp.exp(log_std) * random.normal(ka, mean.shape)
            new, s, reward, done, *_ = jax.vmap(env.step, (0, 0, 0, None))(random.split(ks, envs), s, action, config)
            return (new, s), (obs, action, logp(action, mean, log_std), value, 0.1 * reward.reshape(envs), done)

        (last, _), (obs, action, old, value, reward, done) = lax.scan(
            act, jax.vmap(env.reset, (0, None))(random.split(k0, envs), config), random.split(k1, steps)
        )

        def gae(carry: Tree, x: Tree) -> Tree:
            a = x[1] + 0.99 * (1 - x[2]) * (carry[1] + 0.95 * carry[0]) - x[0]
            return (a, x[0]), a

        advantage = lax.scan(gae, (jnp.zeros(envs), net.apply(p, last)[2]), (value, reward, done), reverse=True)[1]
        order = random.permutation(k2, envs * steps)
        batches = [
            x.reshape(-1, *x.shape[2:])[order].reshape(4, -1, *x.shape[2:])
            for x in (obs, action, old, advantage, advantage + value)
        ]

        def learn(carry: Tree, batch: Tree) -> Tree:
            value, *carry = update(*carry, *batch)
            return tuple(carry), value

        return lax.scan(learn, (p, state), batches)

    return f, (params, state, raw_key(1))


@program()
def mjx_arms() -> Built:
    """MuJoCo MJX: a batch of four-joint arms stepped under torques, without contacts."""
    import mujoco
    from mujoco import mjx

    links = "".join(
        f'<body pos="0 0 .25"><joint name="j{i}" axis="{a}" damping="1" armature=".05"/>'
        '<geom type="capsule" size=".04" fromto="0 0 0 0 0 .25" contype="0" conaffinity="0"/>'
        for i, a in enumerate(["0 0 1", "0 1 0", "0 1 0", "1 0 0"])
    )
    motors = "".join(f'<motor joint="j{i}" gear="5"/>' for i in range(4))
    model = mjx.put_model(
        mujoco.MjModel.from_xml_string(
            f'<mujoco><option timestep=".004"/><worldbody>{links}{"</body>" * 4}</worldbody>'
            f"<actuator>{motors}</actuator></mujoco>"
        )
    )

    def f(q: Tree, controls: Tree) -> Tree:
        def step(d: Tree, u: Tree) -> Tree:
            d = mjx.step(model, d.replace(ctrl=u))
            return d, d.xpos[-1]

        d, tips = lax.scan(step, mjx.make_data(model).replace(qpos=q), controls)
        return d.qpos, d.qvel, tips

    return jax.vmap(f), (normal(arms := sized(128, 8192), 4, scale=0.5), normal(arms, 20, 4))


@program(x64=True)
def vqe_gradient() -> Built:
    """PennyLane VQE: energy of a transverse-field Ising chain and its gradient, by backpropagation."""
    import pennylane as qml

    n = sized(11, 18)
    H = qml.Hamiltonian(
        [1.0] * (n - 1) + [0.7] * n, [qml.Z(i) @ qml.Z(i + 1) for i in range(n - 1)] + [qml.X(i) for i in range(n)]
    )

    @qml.qnode(qml.device("default.qubit", wires=n), interface="jax", diff_method="backprop")
    def energy(w: Tree) -> Tree:
        for layer in w:
            for i in range(n):
                qml.RY(layer[i], i)
            for i in range(n - 1):
                qml.CNOT([i, i + 1])
        return qml.expval(H)

    return jax.value_and_grad(energy), (normal(2, n),)


@program(x64=True)
def heston_greeks() -> Built:
    """Asian calls under Heston dynamics: prices and pathwise Greeks."""
    paths, steps = sized(4096, 1 << 19), 50

    def price(p: Tree, key: Tree, strikes: Tree) -> Tree:
        spot, v0, kappa, theta, xi, rho, rate = p
        dt = 1 / steps

        def step(carry: Tree, z: Tree) -> Tree:
            x, v = carry
            vol = jnp.sqrt(jnp.maximum(v, 1e-4) * dt)
            x = x + (rate - v / 2) * dt + vol * z[0]
            return (x, v + kappa * (theta - v) * dt + xi * vol * (rho * z[0] + jnp.sqrt(1 - rho**2) * z[1])), jnp.exp(x)

        S = lax.scan(
            step, (jnp.full(paths, jnp.log(spot)), jnp.full(paths, v0)), random.normal(key, (steps, 2, paths))
        )[1]
        prices = jnp.exp(-rate) * jnp.maximum(S.mean(0)[:, None] - strikes, 0).mean(0)
        return prices.sum(), prices

    return jax.value_and_grad(price, has_aux=True), (
        floats([100, 0.04, 2, 0.05, 0.2, -0.6, 0.03]),
        raw_key(),
        jnp.linspace(80, 120, 9),
    )


def generations(es: Tree, fitness: Tree, count: int) -> Tree:
    def f(key: Tree, state: Tree, params: Tree, *data: Tree) -> Tree:
        def step(state: Tree, key: Tree) -> Tree:
            ask, tell = random.split(key)
            population, state = es.ask(ask, state, params)
            scores = jax.vmap(lambda x: fitness(x, *data))(population)
            return es.tell(tell, population, scores, state, params)[0], scores.mean()

        state, scores = lax.scan(step, state, random.split(key, count))
        return state.mean, state.std, scores

    return f


@program(x64=True)
def cma_es() -> Built:
    """evosax CMA-ES on the Rosenbrock function. Double precision, so that ranks do not flip."""
    from evosax.algorithms import CMA_ES

    x = normal(40, scale=0.5)
    es = CMA_ES(sized(128, 4096), x)
    root = normal(40, 40, scale=0.15)  # distinct eigenvalues, as in mid-run
    state = es.init(raw_key(), x, es.default_params).replace(C=root @ root.T + 0.2 * jnp.eye(40))
    return generations(es, lambda x: (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum(), 20), (
        raw_key(1),
        state,
        es.default_params,
    )


@program()
def molecule_gnn() -> Built:
    """jraph interaction network on a batch of molecules: one training step."""
    import flax.linen as nn
    import jraph

    graphs, atoms, bonds = sized(64, 4096), 24, 56

    class Net(nn.Module):
        @nn.compact
        def __call__(self, kinds: Tree, edges: Tree, senders: Tree, receivers: Tree) -> Tree:
            def mlp() -> Tree:
                return jraph.concatenated_args(nn.Sequential([nn.Dense(64), nn.silu, nn.Dense(64), nn.LayerNorm()]))

            g = jraph.GraphsTuple(
                nn.Embed(20, 64)(kinds),
                nn.Dense(64)(edges),
                receivers,
                senders,
                None,
                jnp.full(graphs, atoms),
                jnp.full(graphs, bonds),
            )
            for _ in range(2):
                new = jraph.InteractionNetwork(mlp(), mlp())(g)
                g = g._replace(nodes=g.nodes + new.nodes, edges=g.edges + new.edges)
            return nn.Dense(1)(jraph.segment_mean(g.nodes, jnp.repeat(jnp.arange(graphs), atoms), graphs))[:, 0]

    def ends() -> Tree:
        return (integers(atoms, graphs, bonds) + atoms * jnp.arange(graphs)[:, None]).ravel()

    batch = integers(20, graphs * atoms), normal(graphs * bonds, 8), ends(), ends()
    params = Net().init(raw_key(), *batch)
    step, state = adam_step(lambda p, y, *batch: ((Net().apply(p, *batch) - y) ** 2).mean(), params)
    return step, (params, state, normal(graphs), *batch)


@program()
def speech_features() -> Built:
    """Speech front end: pre-emphasis, STFT, mel filters, MFCCs with deltas, normalisation."""

    def f(audio: Tree) -> Tree:
        audio = jnp.concatenate([audio[:, :1], audio[:, 1:] - 0.97 * audio[:, :-1]], 1)
        hz, _, spectrum = jax.scipy.signal.stft(audio, 16000, nperseg=400, noverlap=240, nfft=512)
        knots = 700 * (10 ** (jnp.linspace(0, 2840, 66) / 2595) - 1)
        low, mid, high = knots[:-2, None], knots[1:-1, None], knots[2:, None]
        bank = jnp.maximum(0, jnp.minimum((hz - low) / (mid - low), (high - hz) / (high - mid)))
        mfcc = jax.scipy.fft.dct(jnp.log(bank @ jnp.abs(spectrum) ** 2 + 1e-6), axis=1, norm="ortho")[:, :20]
        return jax.nn.standardize(jnp.concatenate([mfcc, jnp.gradient(mfcc, axis=2)], 1), 2)

    return f, (normal(sized(8, 256), 48000),)


def language_model(vocabulary: int, width: int, length: int, decode: bool) -> Tree:
    import flax.linen as nn

    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens: Tree, positions: Tree) -> Tree:
            embed, drop = nn.Embed(vocabulary, width), lambda x: nn.Dropout(0.1, deterministic=decode)(x)
            x = drop(embed(tokens) + nn.Embed(length, width)(positions))
            for _ in range(2):
                attention = nn.MultiHeadDotProductAttention(4, dropout_rate=0.1, deterministic=decode, decode=decode)
                x += drop(attention(nn.LayerNorm()(x), mask=None if decode else nn.make_causal_mask(tokens)))
                x += drop(nn.Dense(width)(nn.gelu(nn.Dense(4 * width)(nn.LayerNorm()(x)))))
            return embed.attend(nn.LayerNorm()(x))

    return Model()


@program()
def dropout_transformer() -> Built:
    """flax character-level transformer with dropout: one AdamW step."""
    import optax

    model, tokens = language_model(256, sized(128, 512), 64, False), integers(256, sized(8, 256), 65)

    def loss(p: Tree, key: Tree, tokens: Tree) -> Tree:
        return optax.softmax_cross_entropy_with_integer_labels(
            model.apply(p, tokens[:, :-1], jnp.arange(64), rngs={"dropout": key}), tokens[:, 1:]
        ).mean()

    params = model.init(raw_key(), tokens[:, :-1], jnp.arange(64))
    step, state = adam_step(loss, params)
    return step, (params, state, raw_key(1), tokens)


@program()
def linear_recurrent_net() -> Built:
    """Linear recurrent units (a diagonal complex state-space model, by associative scan): one training step."""
    import optax

    width, states = 64, 64

    def layer(p: Tree, u: Tree) -> Tree:
        lam = jnp.exp(-jnp.exp(p["nu"]) + 1j * jnp.exp(p["theta"]))
        x = jax.nn.standardize(u)
        drive = x @ ((p["B"][0] + 1j * p["B"][1]) * jnp.sqrt(1 - jnp.abs(lam) ** 2))
        h = lax.associative_scan(
            lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1]), (jnp.broadcast_to(lam, drive.shape), drive)
        )[1]
        return u + jax.nn.glu(jax.nn.gelu((h @ (p["C"][0] + 1j * p["C"][1])).real + p["D"] * x) @ p["W"])

    def classify(p: Tree, x: Tree) -> Tree:
        x = x @ p["encode"]
        for q in p["layers"]:
            x = layer(q, x)
        return x.mean(0) @ p["decode"]

    params = {
        "encode": normal(3, width, scale=0.5),
        "decode": normal(width, 10, scale=0.1),
        "layers": [
            {
                "nu": normal(states, scale=0.5, mean=-3),
                "theta": normal(states, mean=-2),
                "B": normal(2, width, states, scale=0.09),
                "C": normal(2, states, width, scale=0.12),
                "D": normal(width),
                "W": normal(width, 2 * width, scale=0.12),
            }
            for _ in range(2)
        ],
    }
    step, state = adam_step(
        lambda p, x, y: optax.softmax_cross_entropy_with_integer_labels(jax.vmap(classify, (None, 0))(p, x), y).mean(),
        params,
    )
    return step, (params, state, normal(batch := sized(8, 512), 256, 3), integers(10, batch))
