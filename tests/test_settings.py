import pickle

import numpy as np
import pytest

import rhobayes_numpyro as rb
from tests.support.fitting import fit_model
from tests.support.models import known_scale_model

Y = {"y": np.linspace(-1, 1, 20)}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rb.Rho(beta=0), "beta must be a positive"),
        (lambda: rb.Rho(beta=np.nan), "beta"),
        (lambda: rb.Rho(background="flat"), "background.*'flat'"),
        (lambda: rb.Rho(background=-1.0), "negative"),
        (lambda: rb.Rho(share=1), "below 1"),
        (lambda: rb.Rho(competitor="grid"), "competitor"),
        (lambda: rb.Grid({"a": [1, 2], "b": [1]}), "Grid.product"),
        (lambda: rb.Grid({"a": [np.nan]}), "site 'a'.*finite"),
        (lambda: rb.Grid.product(dict.fromkeys("abcdef", range(1000))), "GB"),
        (lambda: rb.SoftMax(temperature=-1), "temperature"),
        (lambda: rb.RhoNUTS(known_scale_model, target_accept_prob=2), "below 1"),
        (lambda: fit_model(known_scale_model, Y, rho="yes"), "True, False or a Rho"),
        (lambda: fit_model(known_scale_model, Y, sampler="gibbs"), "sampler"),
        (lambda: fit_model(known_scale_model, Y, num_chains=0), "num_chains"),
        (lambda: fit_model(known_scale_model, Y, num_samples=10**11), "GB.*fewer draws"),
        (
            lambda: fit_model(known_scale_model, Y, dims={"y": ["row"]}, coords={"row": [1, 2]}),
            "'row'.*length 20",
        ),
        (
            lambda: fit_model(known_scale_model, Y, rho=rb.Rho(competitor=rb.Grid({"nu": [0]}))),
            "'mu' is missing",
        ),
        (
            lambda: fit_model(known_scale_model, Y, rho=rb.Rho(background=[1.0, 2.0])),
            "site 'y'.*shape",
        ),
        (lambda: rb.statistic(known_scale_model, Y, rho=False), "rho=False"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(rb.ModelError, match=message):
        make()


def test_product_lists_every_combination_and_survives_pickling():
    grid = pickle.loads(pickle.dumps(rb.Grid.product(a=[1, 2], b=[[0, 1], [2, 3], [4, 5]])))
    assert len({(a, *b) for a, b in zip(*grid.values.values(), strict=True)}) == len(grid) == 6
