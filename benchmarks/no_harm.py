"""The default beside stock NumPyro NUTS on clean data, and on the same data with 3% made gross.

python -m benchmarks.no_harm [--seed 0] [NAME ...]      (enumerated_labels needs funsor)
"""

import argparse
import warnings

import numpy as np

import rhobayes_numpyro as rb
from tests.support.agreement import measure_disagreement
from tests.support.fitting import get_draws, run_numpyro_nuts
from tests.support.gallery import GALLERY, add_outliers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(GALLERY))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore", rb.RhoWarning)
    print(
        "| Model | Competitor | Largest shift (sd) | Worst sd ratio | Flagged "
        "| Gross values found | Other flags |"
    )
    print("|---" * 7 + "|")
    for name in options.names:
        model, data, outlier = GALLERY[name](np.random.default_rng(options.seed))
        fit = rb.sample(model, data, num_samples=2000, progress_bar=False)
        shift, ratio = measure_disagreement(get_draws(fit), run_numpyro_nuts(model, data))
        cells = [name, fit.attrs["competitor"], f"{shift:.2f}", f"{ratio:.2f}"]
        cells += [f"{(rb.outliers(fit).probability > 0.5).mean():.1%}", "–", "–"]
        if outlier is not None:
            contaminated, rows = add_outliers(data, outlier)
            table = rb.outliers(rb.sample(model, contaminated, num_samples=250, progress_bar=False))
            flagged = table[table.probability > 0.5]
            found = np.isin(rows, flagged["index"][flagged.site == "y"]).sum()
            cells[-2:] = f"{found} of {len(rows)}", str(len(flagged) - found)
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
