"""Error and coverage of the default fit, beside standard NUTS, Student-t and the oracle.

python -m benchmarks.accuracy [--sets 100] [--rows TEXT ...]
"""

import argparse
import warnings
from functools import partial

import numpy as np

import rhobayes_numpyro as rb
from tests.support import scenarios
from tests.support.random_scenarios import STREAMS

ROWS = {
    "Location, n = 150, clean": scenarios.make_location_case,
    "Location, 5% at +8σ": partial(scenarios.make_location_case, share=0.05, shift=8),
    "Location, 30% at +6σ": partial(scenarios.make_location_case, share=0.3, shift=6),
    "Linear, n = 200, clean": scenarios.make_linear_case,
    "Linear, 10% at +6σ": partial(scenarios.make_linear_case, share=0.1, shift=6),
    "Linear, n = 500, 30% at +6σ": partial(scenarios.make_linear_case, n=500, share=0.3, shift=6),
    "Linear, 10% bad leverage": partial(scenarios.make_linear_case, share=0.1, leverage=10),
    "Linear, −999 in a covariate of 5%": scenarios.make_sentinel_case,
    "Linear, n = 100, a far cluster of 12%": scenarios.make_cluster_case,
    "Linear, that cluster beside a good one of 5%": partial(scenarios.make_cluster_case, good=0.05),
    "Linear, n = 1,000, sentinels and a category of 4": scenarios.make_rare_category_case,
    "Poisson, n = 300, clean": scenarios.make_poisson_case,
    "Poisson, 5% at +6σ": partial(scenarios.make_poisson_case, share=0.05, shift=6),
    "Poisson, 30% at +6σ": partial(scenarios.make_poisson_case, share=0.3, shift=6),
    "Gamma, n = 300, clean": scenarios.make_gamma_case,
    "Gamma, 5% at +6σ": partial(scenarios.make_gamma_case, share=0.05, shift=6),
    "Gamma, 30% at +6σ": partial(scenarios.make_gamma_case, share=0.3, shift=6),
    "Gamma of shape 2, 5% at 1e-8": scenarios.make_near_zero_case,
    "Gamma of shape 0.8, n = 500, 99 in a covariate of 5%": scenarios.make_skewed_sentinel_case,
    "Gamma of shape 0.2, n = 60, clean": partial(scenarios.make_gamma_case, n=60, shape=0.2),
    "Linear, n = 20, 3 coefficients, clean": partial(scenarios.make_linear_case, n=20, p=2),
    "Poisson, 5% bad leverage": partial(scenarios.make_poisson_case, share=0.05, leverage=6),
    "Logistic, n = 200, clean": scenarios.make_logistic_case,
    "Logistic, n = 3,000, 1% events, clean": partial(scenarios.make_logistic_case, n=3000, a=-5.7),
    "Logistic, 1 leverage point": partial(scenarios.make_logistic_case, points=1),
    "Logistic, 2 leverage points": partial(scenarios.make_logistic_case, points=2),
    "Random intercepts, 5% at +10σ": partial(scenarios.make_intercepts_case, share=0.05, shift=10),
    "Mixture, 5% far background": partial(scenarios.make_mixture_case, share=0.05),
    "Linear, 50 coefficients, 10% at +20σ": partial(
        scenarios.make_linear_case, n=1000, p=49, share=0.1, shift=20
    ),
    "Linear, 10% at +4σ": partial(scenarios.make_linear_case, share=0.1, shift=4),
    "Linear, Student-t(3) noise": partial(scenarios.make_linear_case, df=3),
}
SCALES = ("sigma", "shape", "tau")


def measure_fit(model, data, truth, rho, seed):
    """By site, the errors of the posterior means and whether the 95% intervals cover."""
    fit = rb.sample(
        model, data, rho=rho, num_samples=1000 if rho else 250, seed=seed, progress_bar=False
    )
    errors, covered = {}, {}
    for name, value in truth.items():
        draws = fit.posterior[name].values.reshape(-1, np.size(value))
        low, high = np.quantile(draws, [0.025, 0.975], axis=0)
        scale = value if name in SCALES else 1  # a scale's error is relative
        errors[name], covered[name] = (
            (draws.mean(0) - value) / scale,
            (low <= value) & (value <= high),
        )
    return errors, covered, float(fit.sample_stats.diverging.mean())


def compute_rmse(results, scale):
    errors = [e for r in results for name, e in r[0].items() if (name in SCALES) == scale]
    return np.sqrt(np.mean(np.concatenate(errors) ** 2)) if errors else np.nan


def compute_coverage(results, scale):
    covered = [c for r in results for name, c in r[1].items() if (name in SCALES) == scale]
    return np.mean(np.concatenate(covered)) if covered else np.nan


def score_row(make, sets, peers, stream):
    runs = {"rho": [], "oracle": [], "standard": [], "student": []}
    for seed in range(sets):
        case = make(np.random.default_rng([stream, seed]))
        fit = partial(measure_fit, truth=case.truth, seed=seed)
        runs["rho"].append(fit(case.model, case.data, rho=True))
        runs["oracle"].append(fit(case.model, case.drop_outliers(), rho=False))
        if peers:
            standard = (
                fit(case.model, case.data, rho=False)
                if case.is_outlier.any()
                else runs["oracle"][-1]
            )
            runs["standard"].append(standard)
            if case.make_student_model():
                runs["student"].append(fit(case.make_student_model(), case.data, rho=False))
    ratio = {
        k: compute_rmse(v, False) / compute_rmse(runs["oracle"], False) for k, v in runs.items()
    }
    return [
        f"{compute_rmse(runs['oracle'], False):.3f}",
        *(f"{ratio[k]:.2f}" for k in ("rho", "standard", "student")),
        f"{compute_coverage(runs['rho'], False):.0%}",
        f"{compute_rmse(runs['rho'], True) / compute_rmse(runs['oracle'], True):.2f}",
        f"{compute_coverage(runs['rho'], True):.0%}",
        f"{np.mean([r[2] for r in runs['rho']]):.2%}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=100)
    parser.add_argument("--stream", type=int, default=STREAMS["evaluation"], help="seeds the data")
    parser.add_argument(
        "--rows", nargs="*", default=[""], help="keep the rows with any of this text"
    )
    parser.add_argument(
        "--no-peers", action="store_true", help="fit only the default and the oracle"
    )
    options = parser.parse_args()
    warnings.simplefilter("ignore", rb.RhoWarning)
    print(
        "| Data | Oracle RMSE | ρ | Standard | Student-t | ρ coverage "
        "| Scale: ρ | Scale: coverage | Divergent |"
    )
    print("|---" * 9 + "|")
    for name, make in ROWS.items():
        if any(text in name for text in options.rows):
            cells = score_row(make, options.sets, not options.no_peers, options.stream)
            print(
                "|", " | ".join([name, *("–" if "nan" in c else c for c in cells)]), "|", flush=True
            )


if __name__ == "__main__":
    main()
