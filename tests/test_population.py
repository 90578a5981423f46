"""The population model's labels and mean, and the gains of candidate terms."""

from itertools import permutations

import numpy as np
import pandas as pd
import pytest

import pmnlme as nl
from pmnlme.model.candidates import Candidates
from pmnlme.population.candidate_matrix import Precision
from pmnlme.population.gains import Gains
from pmnlme.population.population_model import Effects, PopulationModel
from tests.helpers import linear, linear_model


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_labelled_values_are_read_whatever_the_order_of_the_factor(order):
    rng, params = np.random.default_rng(0), dict.fromkeys("abcd", nl.Param(1))
    x, offset, root = rng.normal(5, 2, (9, 1)), rng.random((9, 4)), rng.random((4, 4))
    population = PopulationModel(params, offset, [Effects(1, ["x"], x)], ((0, 2, 3),))
    other, omega = population.reordered([np.array(order)]), root @ root.T * population.pattern
    theta = other.pack(population.standardise(np.arange(5.0)), omega)
    coef, (chol,) = population.read(pd.DataFrame([theta], columns=other.theta_labels).iloc[:, ::-1])
    np.testing.assert_allclose(chol[0] @ chol[0].T, omega)
    exact = offset + np.arange(4) + x * [0, 4, 0, 0]
    np.testing.assert_allclose(population.mean(coef)[0], exact)


def with_a_factor():
    table, x = linear(0, n=90, q=40, effects=(2.0, -1.0))
    x["site"] = np.resize(list("pqr"), 90)
    table = table.assign(y=table["y"] + 3 * (table["id"] % 3 == 1))
    model = linear_model(table, x, candidates={"a": x.columns})
    return model, Candidates.prepare(model, None).pools[0]


def test_gains_are_those_of_weighted_least_squares():
    rng, pool = np.random.default_rng(0), with_a_factor()[1]
    y, weight, others = rng.normal(size=90), rng.uniform(1, 3, 90), rng.normal(size=(90, 2))
    root = np.sqrt(weight)[:, None]

    def squares(*columns):
        return np.linalg.lstsq(np.hstack(columns) * root, y * root[:, 0])[1].item()

    basis = np.linalg.qr(others * root)[0] * root
    alone = Gains.alone(pool, pool.matrix @ (weight * y), Precision(weight))
    found = alone.adjust(pool.times(basis), y @ basis).chi_square(np.zeros(len(pool)))
    terms = [pool.matrix[pool.design.columns([term])].T for term in range(len(pool))]
    assert found == pytest.approx([squares(others) - squares(others, x) for x in terms], abs=1e-4)
