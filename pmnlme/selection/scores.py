"""The evidence for every candidate given a chosen model, and the credible sets of the chosen."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from scipy.special import fdtrc, softmax

from pmnlme.likelihood.screening import Screen
from pmnlme.model.candidates import DUPLICATE, Candidates
from pmnlme.runtime.arrays import Array
from pmnlme.selection.scored_models import Scored, ScoredModels

ANY = "any"
CREDIBLE = 0.95
STAND_INS = ["param", "marker", "member", "probability"]


def _f_test(statistic: Array, width: Array, units: int, spent: int) -> tuple[Array, Array]:
    """The p-value of a score statistic, and the factor by which the estimated variance changes.

    In a linear model ``R^2 = statistic / units``, and ``F = R^2 / (1 - R^2) freedom / width``.
    """
    explained, freedom = (statistic / units).clip(0, 0.99), np.maximum(units - spent - width, 1)
    factor = (1 - explained) * units / freedom
    return fdtrc(
        np.maximum(width, 1), freedom, explained * units / factor / np.maximum(width, 1)
    ), factor


def score_table(candidates: Candidates, best: Scored, screen: Screen) -> pd.DataFrame:
    """See `pmnlme.scores`."""
    assert best.maximum is not None
    population, support, parts = best.maximum.population, best.choice.support, []
    for param, pool in candidates.pools.items():
        gains, floor = screen.gains(param)
        widths, first = pool.design.widths, pool.design.bounds[:-1]
        p_value, factor = _f_test(
            gains.chi_square(floor), widths, *screen.units(param, pool.twins.index)
        )
        information = np.where((gains.total > floor) & (widths == 1), gains.total, np.nan)
        effect = gains.score[first] / information / pool.spread[first]
        part = np.array([effect, np.sqrt(factor / information) / pool.spread[first], p_value])
        for pair in (pair for pair in support if pair[0] == param):
            test, (at, *more) = screen.test(pair), population.positions(*candidates.effects([pair]))
            own = np.nan if more else best.maximum.values[at]
            part[:, pair[1]] = own, abs(own) / np.sqrt(test.f_statistic), test.p_value
        parts.append(part)
    terms, p_value = _on_any(candidates, best, screen, parts)
    index = pd.MultiIndex.from_product([[ANY], terms], names=candidates.index.names)
    values = np.hstack([*parts, [np.nan * p_value, np.nan * p_value, p_value]]).T
    return pd.DataFrame(values, candidates.index.append(index), ["effect", "se", "p_value"])


def _on_any(
    candidates: Candidates, best: Scored, screen: Screen, parts: Sequence[Array]
) -> tuple[pd.Index, Array]:
    """Each candidate's p-value for no effect on any searched parameter."""
    pools, terms, found = candidates.pools, pd.Index([], dtype="str"), [np.zeros(0)]
    if len(pools) == 1:
        return next(iter(pools.values())).design.terms, parts[0][2]
    chosen = defaultdict(list)
    for pair in sorted(best.choice.support):
        chosen[candidates.name(pair)[1]].append(pair)
    # Columns that keep their origin come first, as they serve a parameter of either kind.
    for pool in sorted(pools.values(), key=lambda each: each.centre.any()):
        if not len(own := np.flatnonzero(~pool.design.terms.isin(terms))):
            continue
        pool = pool.take(own)
        statistic, width = screen.jointly(pool, list(pools))
        units = min(screen.units(param, pool.twins.index) for param in pools)
        for at in np.flatnonzero(pool.design.terms.isin(list(chosen))):
            # A Wald statistic W is the score statistic W / (1 + W / N) of the model without it.
            wald, count = screen.wald(chosen[pool.design.terms[at]])
            statistic[at] = (statistic[at] + wald) / (1 + wald / units[0])
            width[at] += count
        terms = terms.append(pool.design.terms)
        found.append(_f_test(statistic, width, *units)[0])
    return terms, np.concatenate(found)


def stand_ins(models: ScoredModels, best: Scored, screen: Screen) -> pd.DataFrame:
    """For each chosen term, the credible set of the candidates that could take its place.

    Given the other chosen terms, just one holds that place, with a probability in proportion to
    ``exp(-criterion / 2)``. This is the single-effect regression of Wang et al. (2020).
    """
    candidates, support, rows = models.candidates, best.choice.support, []
    copies = duplicates(candidates.set_aside)
    for param, pool in candidates.pools.items():
        own, terms = sorted(pair for pair in support if pair[0] == param), pool.design.terms
        counts = np.ones(len(terms))
        at = terms.get_indexer(pd.Index(list(copies), dtype="str"))
        counts[at[at >= 0]] += np.array([len(each) for each in copies.values()])[at >= 0]
        for pair, change in screen.entries(param, own) if own else ():
            if pair is not None:
                change += models.penalty.entry(
                    best.choice._replace(support=support - {pair}), param
                )
                change[[term for _, term in own if term != pair[1]]] = np.inf
                chance = pd.Series(softmax(np.log(counts) - change / 2), terms)
                members = credible_set(chance, terms[pair[1]], copies)
                rows += [(*candidates.name(pair), *each) for each in members.items()]
    return pd.DataFrame(rows, columns=STAND_INS).astype(
        dict.fromkeys(STAND_INS[:3], "str") | {"probability": float}
    )


def duplicates(set_aside: Mapping[str, str]) -> dict[str, list[str]]:
    """The copies that were set aside, by the candidate that was searched for them."""
    found = defaultdict(list)
    for name, reason in set_aside.items():
        if reason.startswith(DUPLICATE):
            found[reason.removeprefix(DUPLICATE)].append(name)
    return dict(found)


def credible_set(chance: pd.Series, lead: str, copies: Mapping[str, list[str]]) -> dict[str, float]:
    """The lead, and the fewest others that bring its chance to 95%. Copies share theirs equally."""
    order = np.argsort(-chance.to_numpy() - (chance.index == lead), kind="stable")
    count = np.searchsorted(chance.to_numpy()[order].cumsum(), CREDIBLE * chance.sum()) + 1
    return {
        member: value / (1 + len(copies.get(name, ())))
        for name, value in chance.iloc[order[:count]].items()
        for member in [name, *copies.get(name, ())]
    }
