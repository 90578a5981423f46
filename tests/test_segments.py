from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

import pmnlme as nl
from pmnlme.model.evaluator import Evaluator
from pmnlme.runtime.compiler import interpret_graph

TIME, SUBJECT = np.array([1.0, 2, 1, 2, 3, 4, 2]), np.array([0, 0, 1, 1, 1, 1, 2])
SEGMENT, LABELS = np.array([0, 0, 1, 2, 2, 2, 3]), np.array([[0, 5], [1, 5], [1, 6], [2, 7]])
RATE, SIGMA = np.array([0.1, 0.2, 0.5, 0.9]), np.array([1.0, 2, 3, 4])
PHI = np.log([RATE, SIGMA])[:, :, None]
CURVE = (10 + SUBJECT) * np.exp(-RATE[SEGMENT] * TIME)
LOGLIK = np.bincount(SUBJECT, norm.logpdf(9 - TIME, CURVE, SIGMA[SEGMENT]))


@nl.template(k=nl.Param(0.2, "log"))
def decay(time, dose, k):
    return dose * np.exp(-k * time)


@pytest.fixture(scope="module")
def model():
    table = pd.DataFrame({"id": SUBJECT, "t": TIME, "y": 9 - TIME, "amount": 10 + SUBJECT})
    return nl.Model(decay, nl.Data(table, subject="id", time="t", response="y", dose="amount"))


@pytest.fixture(scope="module")
def rows(model):
    return replace(model.rows, segment=SEGMENT, labels=LABELS, output=np.arange(7) % 2)


def evaluate(model, rows, phi):
    density, zeros = model.graphs.density, np.zeros((rows.n_subjects, 1))
    loglik = interpret_graph(density.frozen)(phi, *density.arguments(rows), zeros)[0]
    return Evaluator(model.graphs.curve, rows, compiled=False)(phi)[:, 0], loglik[:, 0]


def test_data_have_one_segment_a_subject_one_output_and_one_level(model):
    for rows in (model.rows, model.rows.take(np.array([2, 1, 1]))):
        np.testing.assert_array_equal(rows.segment, rows.subject)
        assert rows.labels.tolist() == [[0], [1], [2]] and not rows.output.any()


def test_parameters_go_by_segment_and_the_density_by_subject(model, rows):
    curve, loglik = evaluate(model, rows, PHI)
    np.testing.assert_allclose(curve, CURVE)
    np.testing.assert_allclose(loglik, LOGLIK)


def test_picked_rows_keep_their_segments(model, rows):
    picked = rows.pick(at := np.array([0, 4, 5]))
    curve, loglik = evaluate(model, picked, PHI)
    np.testing.assert_allclose(curve, CURVE[at])
    assert picked.output.tolist() == [0, 0, 1] and loglik[2] == 0
    assert picked.take(np.array([1])).segment.tolist() == [1, 1]


def test_taken_subjects_bring_their_segments_and_labels(model, rows):
    taken = rows.take(subjects := np.array([1, 2, 1]))
    assert taken.labels.tolist() == [[0, 5], [0, 6], [1, 7], [2, 5], [2, 6]]
    curve, loglik = evaluate(model, taken, PHI[:, [1, 2, 3, 1, 2]])
    np.testing.assert_allclose(curve, CURVE[rows.rows_of(subjects)])
    np.testing.assert_allclose(loglik, LOGLIK[subjects])
