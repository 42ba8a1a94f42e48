"""Gross failures, coverage and error on scenarios drawn at random.

python -m benchmarks.robustness [--stream evaluation] [--sets 1300] [--family NAME] [--methods ...]

Each method's results are appended to a file in --directory as they come, and a rerun continues from
there. "lmrob" needs Rscript with robustbase, and --family normal. --multilevel draws models with
group effects, which "student" rewrites with Student-t noise and effects.
"""

import argparse
import json
import multiprocessing
import subprocess
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from numpyro import handlers

import rhobayes_numpyro as rb
from tests.support import hierarchical_scenarios
from tests.support.random_scenarios import STREAMS, draw_scenario

LMROB = """
table <- as.matrix(read.table(file("stdin"))); set.seed(0)
fit <- suppressWarnings(robustbase::lmrob(table[, 1] ~ table[, -1], k.max = 2000, max.it = 500))
cat(coef(fit), tryCatch(sqrt(diag(vcov(fit))), error = function(e) coef(fit) * NaN))
"""


def mask_rows(model, is_good, **data):
    class MaskObserved(handlers.mask):
        def process_message(self, message):
            if message["name"] == "y":
                super().process_message(message)

    MaskObserved(model, is_good)(**data)


def summarize_draws(fit, truth):
    draws = np.concatenate([fit.posterior[k].values.reshape(2000, -1) for k in truth], 1)
    low, high = np.quantile(draws, [0.025, 0.975], axis=0)
    return {"mean": draws.mean(0, float), "sd": draws.std(0, float), "low": low, "high": high}


def fit_default(scenario):
    model, data, truth, _ = scenario.case
    return summarize_draws(rb.sample(model, data, num_samples=500, progress_bar=False), truth)


def fit_oracle(scenario):
    model, _, truth, bad = scenario.case
    data = scenario.clean | {"is_good": ~bad}
    fit = rb.sample(partial(mask_rows, model), data, rho=False, num_samples=500, progress_bar=False)
    return summarize_draws(fit, truth)


def fit_student(scenario):
    model, data, truth, _ = scenario.case
    fit = rb.sample(
        partial(model, student=True), data, rho=False, num_samples=500, progress_bar=False
    )
    return summarize_draws(fit, truth)


def fit_lmrob(scenario):
    data = scenario.case.data
    table = pd.DataFrame(np.c_[data["y"], data["X"]]).to_csv(sep=" ", header=False, index=False)
    output = subprocess.check_output(["Rscript", "-e", LMROB], input=table, text=True)
    mean, sd = np.insert(
        np.array(output.replace("NA", "nan").split(), float).reshape(2, -1), 1, np.nan, 1
    )
    return {"mean": mean, "sd": sd, "low": mean - 1.96 * sd, "high": mean + 1.96 * sd}


METHODS = {"oracle": fit_oracle, "default": fit_default, "student": fit_student, "lmrob": fit_lmrob}


def read_records(path):
    lines = path.read_text().splitlines() if path.exists() else []
    return {record["index"]: record for record in map(json.loads, lines)}


def fit_group(name, scenarios, path):
    warnings.simplefilter("ignore")
    for scenario in scenarios:
        try:
            result = {key: values.tolist() for key, values in METHODS[name](scenario).items()}
        except ValueError as error:  # a refusal or a numerical failure
            result = {"error": str(error)}
        with path.open("a") as file:
            file.write(json.dumps({"index": scenario.labels["index"]} | result) + "\n")
    jax.clear_caches()


def run_method(name, scenarios, path, job_count):
    """Fit the scenarios that `path` lacks. Those that share compiled code go to one process."""
    done, groups = read_records(path), defaultdict(list)
    for one in scenarios:
        if one.labels["index"] not in done:
            groups[-one.labels["n"], one.labels["family"]].append(one)
    with ProcessPoolExecutor(job_count, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(partial(fit_group, name, path=path), map(groups.get, sorted(groups))))


def score_scenario(scenario, record, oracle):
    """A refusal counts as a gross failure that covers nothing. Errors are in the oracle's sds."""
    truth = scenario.case.truth
    values = np.concatenate([np.ravel(v) for v in truth.values()])
    is_scale = np.concatenate([np.full(np.size(v), k not in ("a", "b")) for k, v in truth.items()])
    (mean, sd, low, high), (oracle_mean, oracle_sd) = (
        [np.broadcast_to(result.get(key, np.nan), values.shape) for key in keys]
        for result, keys in ((record, ("mean", "sd", "low", "high")), (oracle, ("mean", "sd")))
    )
    is_far = (np.abs(mean - values) > 4 * sd) | ("error" in record)
    is_gross = is_far & (np.abs(oracle_mean - values) < 3 * oracle_sd)
    is_covered = (low <= values) & (values <= high)
    return scenario.labels | {
        "gross": is_gross.any(),
        "gross_coefficient": is_gross[~is_scale].any(),
        "covered": is_covered.mean(),
        "scale_covered": is_covered[is_scale].mean() if is_scale.any() else np.nan,
        "loss": np.mean(((mean - values) / oracle_sd)[~is_scale] ** 2),
        "oracle_loss": np.mean(((oracle_mean - values) / oracle_sd)[~is_scale] ** 2),
    }


def summarize_scores(rows):
    return {
        "sets": len(rows),
        "gross failures": f"{rows.gross.mean():.1%}",
        "of coefficients": f"{rows.gross_coefficient.mean():.1%}",
        "coverage": f"{rows.covered.mean():.1%}",
        "of scales": f"{rows.scale_covered.mean():.1%}",
        "RMSE": f"{np.sqrt(rows.loss.mean() / rows.oracle_loss.mean()):.2f}",
    }


def tabulate_scores(scores):
    if "groups" in scores:
        main, groups, columns = scores, {}, ("groups", "centered", "family", "kind")
    else:
        main, columns = scores[(scores.n >= 50) & (scores.share <= 0.2)], ("n", "family", "kind")
        groups = {
            "n ≥ 50, up to 20% bad": main,
            "n = 20, up to 20% bad": scores[(scores.n < 50) & (scores.share <= 0.2)],
            "n ≥ 50, 30% bad": scores[(scores.n >= 50) & (scores.share > 0.2)],
        }
    groups["all"] = scores
    for column in columns:
        groups |= {f"{column}: {key}": rows for key, rows in main.groupby(column)}
    return pd.DataFrame({k: summarize_scores(v) for k, v in groups.items() if len(v)}).T


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stream", choices=STREAMS, default="tuning")
    parser.add_argument("--sets", type=int, default=1300)
    parser.add_argument("--family")
    parser.add_argument("--multilevel", action="store_true")
    parser.add_argument("--shift-scale", choices=["residual", "response"], default="residual")
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=["default"])
    parser.add_argument("--directory", type=Path, default=Path("build/robustness"))
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    if options.multilevel:
        suite, draw = "multilevel", hierarchical_scenarios.draw_scenario
    else:
        suite, draw = options.shift_scale, partial(draw_scenario, shift_scale=options.shift_scale)
    scenarios = [draw(options.stream, i, options.family) for i in range(options.sets)]
    directory = options.directory / "-".join(filter(None, (options.stream, options.family, suite)))
    directory.mkdir(parents=True, exist_ok=True)
    records = {}
    for name in ("oracle", *options.methods):
        run_method(name, scenarios, directory / f"{name}.jsonl", options.jobs)
        records[name] = read_records(directory / f"{name}.jsonl")
    for name in records:
        scores = [
            score_scenario(one, records[name][i], records["oracle"][i])
            for i, one in enumerate(scenarios)
        ]
        print(f"\n{name}\n{tabulate_scores(pd.DataFrame(scores)).to_string()}")


if __name__ == "__main__":
    main()
