"""What the responses in a table to predict say about its subjects' random effects."""

from dataclasses import replace

import numpy as np
import pandas as pd

from pmnlme.data.records import Records
from pmnlme.likelihood.individuals import Individuals
from pmnlme.likelihood.modes import integrate
from pmnlme.likelihood.propagation import factors
from pmnlme.model.evaluator import Density
from pmnlme.model.graph import Graphs
from pmnlme.model.model import Model
from pmnlme.observations.autocorrelation import TIME, log_dependence
from pmnlme.observations.outputs import Output
from pmnlme.report.results import Inference
from pmnlme.report.targets import Targets
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing

_SETS, _BATCH = 2000, 100  # draws that give the covariance of a new subject's groups


def condition(found: Inference, targets: Targets, mean: Array) -> tuple[Array, Individuals | None]:
    """The subjects that come with new responses, and their distributions at the estimates.

    `mean` is the population's. A subject of the fit keeps its fitted responses, under the doses and
    covariates that they had. The new responses inform only their own subject, not its groups.
    """
    point, model = found.point, found.model
    new, old = _evidence(targets, model.rows)
    informed = np.unique(targets.rows.subject[new])
    if not len(informed) or not len(model.population().varying):
        return informed, None
    rows, known = targets.rows.pick(new).take(informed), targets.known[informed]
    wrong, problem = model.observation.check(rows)
    if len(refused := targets.subjects[informed][np.unique(rows.subject[wrong])]):
        raise ValueError(f"The responses of subjects {listing(refused)}: {problem}")
    earlier = model.rows.pick(old)
    # The time at risk that the fitted rows cover is not counted again.
    covered = pd.Series(earlier.time).groupby([earlier.subject, earlier.output]).max()
    since = covered.reindex(pd.MultiIndex.from_arrays([known[rows.subject], rows.output]))
    rows = model.observation.integration.with_nodes(rows, since.fillna(0).to_numpy())
    density = Density(Graphs(model.template, model.observation, rows).density, rows, compiled=False)
    if len(returning := np.flatnonzero(np.isin(known, earlier.subject))):
        before = Density(model.graphs.density, earlier.take(known[returning]), compiled=False)
        shift = point.mean()[0, known[returning]] - mean[informed[returning]]
        density = _WithEarlier(model, density, before, returning, shift)
    shift, chol = _before(found, targets, informed)
    integrals = integrate(density, mean[informed] + shift, chol)
    if len(lost := targets.subjects[informed][~np.isfinite(integrals.loglik)]):
        raise ValueError(
            f"The responses of subjects {listing(lost)} are impossible under the model."
        )
    own = Individuals.at(integrals, np.zeros((*shift.shape, shift.shape[1])))
    # The share of a change in the population's mean that the subject's data undo.
    pull = (chol @ chol.mT - own.factor @ own.factor.mT) @ _inverse(chol @ chol.mT)
    return informed, replace(own, pull=pull)


def _before(found: Inference, targets: Targets, subjects: Array) -> tuple[Array, Array]:
    """What the groups add to these subjects' means, and a factor of their covariance about that."""
    point, members, known = found.point, targets.membership, targets.known[subjects]
    shift, chol = members.expected(point.group_effects)[0, subjects], point.chol[0]
    if not members.levels:
        return shift, chol
    covariance = np.zeros((len(subjects), len(chol), len(chol)))
    if (known < 0).any():
        rng, centre = np.random.default_rng(0), point.mean(targets.covariates)[0, subjects] + shift
        for _ in range(_SETS // _BATCH):
            drawn = found.given(_BATCH, rng)
            values = drawn.mean(targets.covariates) + members.expected(drawn.group_effects)
            apart = values[:, subjects] - centre
            covariance += np.einsum("snj,snk->njk", apart, apart) / _SETS
    if (known >= 0).any():
        (own, spread), at = found.cavity(), known[known >= 0]
        fitted = found.model.membership.expected(point.group_effects)[0]
        shift[known >= 0] += own[at] - fitted[at]
        covariance[known >= 0] = spread[at]
    for root, size in members.roots(point.level_chols, given=True):
        covariance += size[subjects, None, None] ** 2 * (root @ root.mT)
    return shift, factors(covariance + chol @ chol.T, found.model.population().varying)


def _inverse(omega: Array) -> Array:
    """The pseudo-inverse of a covariance matrix, whatever the units of its parameters."""
    sd = np.sqrt(np.einsum("...jj->...j", omega))
    sd[sd == 0] = 1
    scale = sd[..., None] * sd[..., None, :]
    return np.linalg.pinv(omega / scale, 1e-10, hermitian=True) / scale


def _evidence(targets: Targets, fitted: Records) -> tuple[Array, Array]:
    """The table's rows whose responses are new, and the fitted rows that still count.

    A response that the fit has already is not new. A new one replaces any at its time that the
    table does not repeat.
    """
    measured = np.flatnonzero(targets.measured)
    rows = targets.rows.pick(measured)
    earlier = np.flatnonzero(np.isin(fitted.subject, targets.known[rows.subject]))

    def keys(subject: Array, rows: Records) -> pd.MultiIndex:
        # Rounded, as a table may have been through a file since the fit.
        parts = [
            subject,
            rows.output,
            rows.time.round(8),
            rows.response.astype(np.float32),
            rows.censored,
        ]
        replicate = pd.Series(subject).groupby(parts).cumcount()
        return pd.MultiIndex.from_arrays([*parts, replicate.to_numpy()])

    new = keys(targets.known[rows.subject], rows)
    old = keys(fitted.subject[earlier], fitted.pick(earlier))
    fresh = ~new.isin(old)
    replaced = old.droplevel([3, 4, 5]).isin(new[fresh].droplevel([3, 4, 5])) & ~old.isin(new)
    return measured[fresh], earlier[~replaced]


class _WithEarlier(Density):
    """A log-likelihood to which the subjects `returning` add that of their fitted rows.

    The random effects are shared, but the covariates may have changed, which moves the parameters
    of the fitted rows by `shift`.
    """

    def __init__(
        self, model: Model, new: Density, earlier: Density, returning: Array, shift: Array
    ) -> None:
        super().__init__(new.graph, new.rows, compiled=False)
        self._model = model
        self._new, self._earlier, self._returning, self._shift = new, earlier, returning, shift

    def __call__(self, phi: Array) -> Array:
        values = self._new(phi)
        now = phi[:, self._returning]
        values[self._returning] += self._earlier(then := now + self._shift.T[..., None])
        for part in (x for x in self._model.observation.parts if x.model.autocorrelated):
            values[self._returning] += np.nan_to_num(self._joined(part, now, then))
        return values

    def _joined(self, part: Output, *phis: Array) -> Array:
        """What autocorrelated errors gain from making one series, in a subject with no reset."""
        parts, errors, taus = [], [], []
        both = self.rows.take(self._returning), self._earlier.rows
        for rows, phi in zip(both, phis, strict=True):
            parts.append(rows := rows.pick(np.flatnonzero(rows.output == part.number)))
            if not len(rows.time):
                return np.zeros(phi.shape[1:])
            values = part.own(self._model.observation.values(rows, phi.T), np.transpose)
            errors.append(
                part.model.weighted(rows.response[:, None], self._model.curve(rows)(phi), values)
            )
            taus.append(np.broadcast_to(values[TIME], errors[-1].shape))
        subject, time = (
            np.concatenate([getattr(x, k) for x in parts]) for k in ("subject", "time")
        )
        order = np.lexsort((time, subject))
        first, gap = np.diff(subject[order], prepend=-1) > 0, np.diff(time[order], prepend=0)
        series = {"previous": np.arange(len(gap)) - ~first, "gap": np.where(first, np.inf, gap)}
        gained, breaks = np.zeros(phis[0].shape[1:]), np.zeros((2, len(self._returning)))
        joined = log_dependence(series, np.vstack(errors)[order], np.vstack(taus)[order])
        np.add.at(gained, subject[order], joined)
        for rows, own, tau, count in zip(parts, errors, taus, breaks, strict=True):
            np.subtract.at(gained, rows.subject, log_dependence(rows.series, own, tau))
            np.add.at(count, rows.subject, np.isinf(rows.series["gap"]))
        return np.where((breaks == 1).all(axis=0)[:, None], gained, 0)

    def take(self, subjects: Array) -> Density:  # type: ignore[override]
        at = pd.Index(self._returning).get_indexer(pd.Index(subjects))
        new = self._new.take(subjects)
        if not len(returning := np.flatnonzero(at >= 0)):
            return new
        at = at[returning]
        return _WithEarlier(self._model, new, self._earlier.take(at), returning, self._shift[at])
