"""How often a fit's diagnosis is right, on simulated regressions of 500 rows.

python -m benchmarks.diagnosis [--stream evaluation] [--sets 100]
"""

import argparse
import warnings
from collections import Counter

import numpy as np

import rhobayes_numpyro as rb
from tests.support.diagnosis_cases import CASES, get_diagnosis
from tests.support.random_scenarios import STREAMS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stream", choices=STREAMS, default="tuning")
    parser.add_argument("--sets", type=int, default=100)
    options = parser.parse_args()
    warnings.simplefilter("ignore", rb.RhoWarning)
    print("| Data | Right | Warned | Other diagnoses |\n" + "|---" * 4 + "|")
    for name, (make, expected) in CASES.items():
        found, warned = Counter(), 0
        for seed in range(options.sets):
            model, data = make(np.random.default_rng([STREAMS[options.stream], seed]))
            fit = rb.sample(model, data, num_samples=100, progress_bar=False)
            found[get_diagnosis(fit)] += 1
            warned += bool(fit.attrs["warnings"])
        right = sum(found[key] for key in expected) / options.sets
        others = ", ".join(f"{k}: {v}" for k, v in found.most_common() if k not in expected)
        print(
            f"| {name} | {right:.0%} | {warned / options.sets:.0%} | {others or '–'} |", flush=True
        )


if __name__ == "__main__":
    main()
