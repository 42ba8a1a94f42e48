"""Fit Newcomb's measurements of the speed of light both ways: `python -m rhobayes_numpyro.demo`."""

import numpyro
import numpyro.distributions as dist

from .report.compare import compare

# Simon Newcomb's 66 passage times of 1882, in nanoseconds above 24,800, as published by Stigler
# (1977), "Do robust estimators work with real data?", Annals of Statistics 5, 1055-1098.
NEWCOMB = [
    28, -44, 29, 30, 24, 28, 37, 32, 36, 27, 26, 28, 29, 26, 27, 22, 23, 20, 25, 25, 36, 23,
    31, 32, 24, 27, 33, 16, 24, 29, 36, 21, 28, 26, 27, 27, 32, 25, 28, 24, 40, 21, 31, 32,
    28, 26, 30, 27, 26, 24, 32, 29, 34, -2, 25, 19, 36, 29, 30, 22, 28, 33, 39, 25, 16, 23,
]  # fmt: skip


def model(y: list[int]) -> None:
    mu = numpyro.sample("mu", dist.Normal(0, 100))
    sigma = numpyro.sample("sigma", dist.HalfNormal(50))
    numpyro.sample("y", dist.Normal(mu, sigma), obs=y)


if __name__ == "__main__":
    print("Newcomb's passage times of light, under a Normal model\n")
    print(compare(model, {"y": NEWCOMB}))
