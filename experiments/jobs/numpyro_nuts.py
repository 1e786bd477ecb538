"""Samples a logistic regression with coefficients for each group by NUTS, and then predicts from the draws."""

import os
from typing import Any

import jax
import numpy as np


def main() -> None:
    import numpyro
    from numpyro import distributions, infer

    generator, rows, groups, features = np.random.default_rng(0), 4000, 60, 4
    members, x = generator.integers(groups, size=rows), generator.standard_normal((rows, features), "f4")
    true_slopes = generator.normal([-0.5, 1.0, 0.3, -0.8], 0.5, (groups, features))
    outcomes = generator.logistic(size=rows) < (x * true_slopes[members]).sum(1)

    def model(x: Any, members: Any, outcomes: Any = None) -> None:
        mean = numpyro.sample("mean", distributions.Normal(0, 2).expand([features]))
        spread = numpyro.sample("spread", distributions.HalfNormal().expand([features]))
        slopes = mean + spread * numpyro.sample("offsets", distributions.Normal().expand([groups, features]))
        numpyro.sample("outcomes", distributions.Bernoulli(logits=(x * slopes[members]).sum(1)), obs=outcomes)

    draws = 400 * int(os.environ.get("LONGER", 1))
    sampler = infer.MCMC(infer.NUTS(model), num_warmup=draws, num_samples=draws)
    sampler.run(jax.random.key(0), x, members, outcomes)
    print(infer.Predictive(model, sampler.get_samples())(jax.random.key(1), x, members)["outcomes"].mean())


if __name__ == "__main__":
    main()
