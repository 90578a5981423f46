"""The rows at which to predict or simulate."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from pmnlme.data.columns import sort_labels, to_labels, to_numbers
from pmnlme.data.covariates import Covariates
from pmnlme.data.events import DOSE_COLUMNS, EVENT_COLUMNS, event_names
from pmnlme.data.genotypes import Genotypes
from pmnlme.data.outputs import output_labels, output_names
from pmnlme.data.records import Records
from pmnlme.data.table import Data
from pmnlme.model.estimates import Estimates
from pmnlme.model.membership import Membership
from pmnlme.model.model import Model
from pmnlme.model.outputs import refuse_several
from pmnlme.report import history
from pmnlme.report.history import Timeline
from pmnlme.report.request import Request
from pmnlme.report.strata import Wanted, chosen_outputs
from pmnlme.runtime.arrays import Array, ranges
from pmnlme.runtime.messages import listing


@dataclass(frozen=True)
class Targets:
    """Rows to evaluate, with their subjects' covariates.

    `known` is each subject's number in the fitted data, or -1. `measured` marks the rows that
    hold a response from the user's table. `order` lists the rows that were asked for, as they go
    under `index`. Row ``r`` comes from ``records.iloc[source[r]]``.
    """

    subjects: pd.Index
    rows: Records
    covariates: Covariates | None  # None for the fitted subjects as they were
    known: Array
    measured: Array
    order: Array
    index: pd.Index
    records: pd.DataFrame
    source: Array
    membership: Membership

    @classmethod
    def read(
        cls,
        estimates: Estimates,
        new: Data | pd.DataFrame | Genotypes | None,
        times: Any = None,
        output: Wanted = None,
    ) -> Self:
        """The fitted rows, new data or a new table; at `times` for each subject if given.

        A row that names no output is repeated for each of `output`. One that names another is not
        asked for.
        """
        wanted = list(chosen_outputs(estimates.model.data, output, measured=False))
        return cls._read(estimates, new, times)._for_outputs(wanted, output is not None)

    def _for_outputs(self, wanted: list[int], only: bool) -> Self:
        rows = self.rows
        if not rows.outputs:
            return self
        counts = np.where(rows.output < 0, len(wanted), 1)
        at, first = np.arange(len(counts)).repeat(counts), np.cumsum(counts) - counts
        output = np.where(rows.output[at] < 0, np.array(wanted)[ranges(0, counts)], rows.output[at])
        order, index = (
            ranges(first[self.order], counts[self.order]),
            self.index.repeat(counts[self.order]),
        )
        if not (asked := np.isin(output[order], wanted) | (not only)).any():
            raise ValueError("No row is of that output. Give times=, or rows that name no output.")
        return replace(
            self,
            rows=rows.pick(at, output=output),
            measured=self.measured[at],
            order=order[asked],
            index=index[asked],
            source=self.source[at],
        )

    @classmethod
    def _read(
        cls, estimates: Estimates, new: Data | pd.DataFrame | Genotypes | None, times: Any
    ) -> Self:
        model, old = estimates.model, estimates.model.data
        if times is not None:
            times = to_numbers(pd.Series(np.atleast_1d(times), name="times"))
            if not len(times) or np.isnan(times).any():
                raise ValueError("times must hold numbers.")
        if new is None and (times is None or _only_time_varies(model)):
            return cls._fitted(model, times)
        chosen = [name for each in estimates.designs.values() for name in each.columns_read]
        needed = [*model.columns_of_terms, *chosen]
        keys = [each.key for each in old.covariates.grouped] + [
            x.grouping.by for x in model.level_terms
        ]
        keys = [name for name in dict.fromkeys(keys) if name != old.names["subject"]]
        wanted = list(dict.fromkeys([*needed, *model.observation.columns, *keys]))
        read = [*wanted, *filter(None, [old.names["dose"]])]
        if new is None:
            new = pd.DataFrame({old.names["subject"]: old.subjects})
        if isinstance(new, Data):
            request = Request.from_data(new, old, read)
        elif isinstance(new, pd.DataFrame | Genotypes):
            table = _with_keys(new.table if isinstance(new, Genotypes) else new, model)
            request = Request.from_table(table, old, read, times is None, keys)
        else:
            raise ValueError(f"New data must be a DataFrame or a Data, not {type(new).__name__}.")
        return cls._complete(model, request, wanted, set(needed), times)

    @classmethod
    def _fitted(cls, model: Model, times: Array | None) -> Self:
        """The fitted rows, or each subject's first row moved to each of `times`."""
        old, rows = model.data, model.rows
        subjects, index, source = np.arange(old.n_subjects), old.table.index, old.observed
        if times is not None:
            first = rows.starts.repeat(len(times))
            output = np.full(len(first), -1 if rows.outputs else 0)
            rows = rows.pick(first, time=np.tile(times, len(subjects)), output=output)
            index, source = pd.RangeIndex(len(first)), source[first]
        every, records = np.arange(len(index)), old.covariates.records
        return cls(
            old.subjects,
            rows,
            None,
            subjects,
            every < 0,
            every,
            index,
            records,
            source,
            model.membership,
        )

    @classmethod
    def _complete(
        cls,
        model: Model,
        request: Request,
        wanted: list[str],
        needed: set[str],
        times: Array | None,
    ) -> Self:
        old, events = model.data, request.events
        subject, time, response = (str(request.names[x]) for x in ("subject", "time", "response"))
        labels = request.table[subject]
        subjects = sort_labels(labels.iloc[request.asked] if times is None else labels)
        if not len(subjects):
            raise ValueError("The table has no row to predict at. Add some, or give times=.")
        known = old.subjects.get_indexer(subjects)
        given = Timeline.read(
            request.table, subjects.get_indexer(pd.Index(labels)), time, response, events
        )
        wanted = [
            name
            for name in dict.fromkeys([*wanted, *filter(None, [request.names["dose"]])])
            if name not in (subject, time, response)
            and not (events and name.upper() in set(EVENT_COLUMNS) - {"C"})
            and not any(name in each for each in request.tables)
        ]
        # What the request leaves out of a table of groups is looked up there by the group's label.
        apart = [request.table, old.covariates.records, *old.covariates.tables]
        left = [name for name in wanted if not any(name in x for x in apart)]
        grouped: list[tuple[str, pd.DataFrame, bool]] = []
        for each in reversed(old.covariates.grouped):
            if (own := each.table.columns.intersection(left)).size:
                grouped.insert(0, (each.key, each.table[own], strict := not needed.isdisjoint(own)))
                needed |= {each.key} if strict else set()
        wanted = list(
            pd.Index(wanted).difference([x for _, own, _ in grouped for x in own], sort=False)
        )
        past = Timeline.fitted(old, subjects, wanted)

        records = _samples(request, given, times, len(subjects))
        if (blank := np.isnan(records["time"])).any():
            where = request.index[records["asked"]] if times is None else records["source"]
            raise ValueError(f"Column {time!r} is blank in rows {listing(where[blank])}.")
        if events:
            records = _with_doses(records, given, past, old, subjects)
        table, tables = history.with_covariates(
            records, given, past, old, subjects, wanted, needed | {request.names["dose"]}
        )
        table[subject], table[time] = subjects[records["subject"]], records["time"]
        table[response] = np.nan_to_num(records["response"])
        table = _plain_samples(table, records, request)
        if events and "doses" in model.template.columns:
            table = history.with_every_route(table, old)
        names, tables = None if events else request.names, [*request.tables, *tables]
        data = Data._of_records(table, names, [(None, x) for x in tables], old.covariates.verbatim)
        for lookup in grouped:
            data.covariates = data.covariates.with_group_table(*lookup)
        groups = [
            pd.Series(data.subjects)
            if by == old.names["subject"]
            else _as_fitted(data.covariates.labels(by, False), by, old)
            for by in (term.grouping.by for term in model.level_terms)
        ]

        at = data.covariates.records.index.to_numpy()[data.observed]
        facts = {fact: values[at] for fact, values in records.facts.items()}
        origin = history.start_times(records, given, old, known, events)
        data.rows = data.rows.with_first_origin(origin)
        if events:
            data.rows = data.rows.after_doses(facts["free"])

        if old.rows.outputs:
            output = _outputs(request, facts, old)
            data.rows = replace(data.rows, output=output, outputs=old.rows.outputs)
        else:
            refuse_several(data, model.template)

        asked = facts["asked"]
        order = np.argsort(asked)[(asked < 0).sum() :]
        # As in `Data`, the user's records are sorted by subject.
        shown = given["source"][np.argsort(given["subject"], kind="stable")]
        return cls(
            data.subjects,
            model.rows_for(data),
            data.covariates,
            known,
            ~np.isnan(facts["response"]),
            order,
            request.index if times is None else pd.RangeIndex(len(order)),
            request.shown.iloc[shown],
            pd.Index(shown).get_indexer(pd.Index(facts["source"])),
            Membership.of(model.level_terms, (len(subjects), len(model.params)), groups),
        )

    def frame(self, **columns: Array) -> pd.DataFrame:
        """Values for the rows that were asked for, beside their subjects and times."""
        place = {"subject": self.subjects[self.rows.subject], "time": self.rows.time}
        if self.rows.outputs:
            place["output"] = np.array(self.rows.outputs)[self.rows.output]
        return pd.DataFrame(place | columns).iloc[self.order].set_axis(self.index)


def _outputs(request: Request, facts: dict[str, Array], old: Data) -> Array:
    """The number of each sample's output, or -1 where it names none."""
    column, names = request.names.get("output"), old.rows.outputs
    labels = output_labels(request.table, column).iloc[facts["source"]].mask(facts["made"])
    named = labels.map(lambda label: old.output_of.get(label, label))
    found = pd.Index(names).get_indexer(pd.Index(named))
    if len(wrong := labels[(found < 0) & labels.notna()].unique()):
        raise ValueError(
            f"Column {column!r} holds {listing(wrong)}; the outputs are {listing(names)}."
        )
    if len(measured := np.unique(old.rows.output)) == 1:
        return np.where(
            (found < 0) & ~facts["made"] & ~np.isnan(facts["response"]), measured, found
        )
    if ((found < 0) & ~np.isnan(facts["response"])).any():
        raise ValueError(
            f"A row with a response must say in {old.names['output']!r} which output it measures."
        )
    return found


def _with_keys(table: pd.DataFrame, model: Model) -> pd.DataFrame:
    """Genotypes, whose labels are those of groups if the fit's markers or kinship were."""
    old, subject = model.data, str(model.data.names["subject"])
    if table.index.name != "subject" or subject in table:
        return table
    labels, kinships = to_labels(table.index), (term.grouping for term in model.level_terms)
    keys = [x.key for x in old.covariates.grouped if x.table.columns.isin(table.columns).any()]
    if not any(each.columns.isin(table.columns).any() for each in old.covariates.tables):
        keys += [x.by for x in kinships if x.kinship and (x.kinship.find(labels) >= 0).any()]
    if not (keys := [key for key in keys if key not in table]) or subject in keys:
        return table
    # The subjects are new, though a fitted one may have the number of an accession.
    columns = dict.fromkeys(keys, labels.array) | {subject: (f"{keys[0]} " + labels).array}
    return table.assign(**columns)


def _as_fitted(labels: pd.Series, by: str, old: Data) -> pd.Series:
    """The labels of groups, with 001 for 1 if the fitted ones were numbers."""
    numbers = old.covariates.by_subject(old.covariates.spelling(by)).dtype.kind in "iuf"
    return to_labels(pd.to_numeric(labels, errors="coerce")).fillna(labels) if numbers else labels


def _only_time_varies(model: Model) -> bool:
    """Whether all of a subject's records have the same doses behind them and the same columns."""
    data, columns = model.data, {*model.template.columns, *model.observation.columns}
    own = columns & {data.names["time"], data.names["response"]}
    return not (data.events or own or any(map(data.covariates.varies, columns)))


def _samples(request: Request, given: Timeline, times: Array | None, subjects: int) -> Timeline:
    """The rows to evaluate. `asked` is a row's place in the answer, or -1 if it only informs."""
    if times is None:
        rows = np.searchsorted(given["source"], request.asked)
        return given.take(rows).assign(asked=np.arange(len(rows)), made=False)
    grid = given.assign(time=np.nan_to_num(given["time"])).at(times, subjects)
    measured = given.take(~np.isnan(given["response"])).assign(asked=-1, made=False)
    asked = np.arange(len(grid.table))
    if not request.labelled:  # the answer follows the table, though "new 10" sorts before "new 2"
        first = pd.Series(given["source"]).groupby(given["subject"]).min().to_numpy()
        asked = np.argsort(np.argsort(first[grid["subject"]], kind="stable"))
    return Timeline.join([grid.assign(asked=asked, made=True), measured])


def _with_doses(
    samples: Timeline, given: Timeline, past: Timeline, old: Data, subjects: pd.Index
) -> Timeline:
    """The samples among each subject's doses and resets: the table's, or else those of the fit."""
    own = np.unique(given["subject"][np.isin(given["evid"], (1, 3, 4))])
    parts = [given.take(np.isin(given["subject"], own))]
    if old.events:
        parts.append(past.take(~np.isin(past["subject"], own)))
    events = Timeline.join(parts).assign(made=False)
    undosed = ~np.isin(np.arange(len(subjects)), events["subject"])
    if undosed.any() and old.rows.n_doses and "AMT" not in event_names(given.table):
        raise ValueError(
            f"New subjects need their dose records: give AMT for {listing(subjects[undosed])}, as "
            "in the fitted data."
        )
    place = pd.Index(parts[0]["source"]).get_indexer(pd.Index(samples["source"]))
    samples = samples.assign(place=np.where((place < 0) | samples["made"], np.nan, place))
    return history.among_events(samples, events, subjects)


def _plain_samples(table: pd.DataFrame, records: Timeline, request: Request) -> pd.DataFrame:
    """The table with every sample an observation, which is censored only if it was measured."""
    names = event_names(table) if request.events else {"CENS": request.names["censored"]}
    unmeasured = np.isnan(records["response"])
    blanked = dict.fromkeys(("CENS", "LIMIT"), unmeasured)
    blanked |= dict.fromkeys(DOSE_COLUMNS, records["made"])
    for key, where in blanked.items():
        if (name := names.get(key)) is not None:
            cells = table[name] if table[name].dtype.kind in "iuf" else table[name].mask(where)
            table[name] = np.where(where, np.nan, to_numbers(cells))
    if request.events:
        for name in output_names(table):
            table[name] = table[name].mask(records["made"])
        table[str(names.get("EVID", "EVID"))] = records["evid"]
        table[str(names.get("MDV", "MDV"))] = 0
    return table
