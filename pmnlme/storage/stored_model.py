"""A model's data and choices as DataTree groups, with no code in them."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from typing import Any

import pandas as pd
import xarray as xr

from pmnlme.curves.params import Param
from pmnlme.curves.template import Template
from pmnlme.data.alleles import alleles_of
from pmnlme.data.event_reader import EventReader
from pmnlme.data.events import EVENT_COLUMNS
from pmnlme.data.missing import LeftOut
from pmnlme.data.table import Data
from pmnlme.model.levels import Level
from pmnlme.model.model import Model
from pmnlme.model.outputs import Residual
from pmnlme.runtime.messages import listing
from pmnlme.storage.stored_observation import describe_outputs, rebuild_residual, single_output
from pmnlme.storage.stored_table import pack, unpack

_FORMAT = 2
_OTHER_COLUMNS = 100  # of a table this narrow, even the columns that no term reads are kept
_FIXED = ("transform", "bounds", "estimate", "omega")


def _describe(params: Mapping[str, Param]) -> dict[str, Any]:
    return {
        name: {
            "transform": each.transform,
            "bounds": None if each.bounds is None else list(map(float, each.bounds)),
            "estimate": bool(each.estimate),
            "random": bool(each.random),
            "omega": None if each.omega is None else float(each.omega),
            "start": None if each.start is None else float(each.start),
        }
        for name, each in params.items()
    }


def model_groups(model: Model, candidates: Mapping[str, Iterable[str]]) -> dict[str, xr.Dataset]:
    """The groups that `read_data` and `rebuild` read. Of the candidates only these are kept."""
    data, names = model.data, list(model.params)
    terms = {name: list(each) for name, each in candidates.items()}
    read = [*model.columns_read, *data.names.values(), *(x.key for x in data.covariates.grouped)]
    for name, each in terms.items():
        design = model.candidate_designs[name]
        read += design.take(design.terms.get_indexer(each)).columns_read
    groups, covariates, stored = {}, data.covariates, []
    tables = [covariates.records, *covariates.tables]
    for at, (table, others) in enumerate(zip(tables, covariates.unobserved, strict=True)):
        needed = [
            each.columns.isin(read)
            | (each.columns.str.upper().isin(EVENT_COLUMNS) & (data.events and not at))
            for each in (table, others)
        ]
        kept = table.loc[:, needed[0] | (table.shape[1] <= _OTHER_COLUMNS)]
        groups[f"table_{at}"] = pack(kept)
        stored += list(kept.columns)
        if len(others) and needed[1].any():
            groups[f"unobserved_{at}"] = pack(others.loc[:, needed[1]])
    for at, table in enumerate(x.table for x in covariates.grouped):
        kept = table.loc[:, table.columns.isin(read) | (table.shape[1] <= _OTHER_COLUMNS)]
        groups[f"grouped_{at}"] = pack(kept)
        stored += list(kept.columns)
    for at, term in enumerate(model.level_terms):
        if (kinship := term.grouping.kinship) is not None:
            labels = {"label": kinship.labels.to_numpy(object)}
            groups[f"kinship_{at}"] = xr.Dataset(
                {"value": (("label", "other"), kinship.matrix)}, labels
            )
    spec = {
        "format": _FORMAT,
        "template": model.template.name,
        "names": {role: name if name is None else str(name) for role, name in data.names.items()},
        "events": data.events,
        "left_out": {key: int(count) for key, count in data.left_out.items()},
        "reasons": data.left_out.reasons,
        "reader": asdict(data.reader),
        "alleles": alleles_of(covariates.alleles, stored),
        "verbatim": covariates.verbatim,
        "tables": len(tables),
        "grouped": [each.key for each in covariates.grouped],
        "levels": [
            {"by": x.grouping.by, "blocks": [[names[j] for j in block] for block in x.blocks]}
            for x in model.level_terms
        ],
        "outputs": data.rows.outputs,
        "output_of": dict(data.output_of),
        "params": _describe(model.template.params),
        "constants": dict(model.template.constants),
        "observations": describe_outputs(model.observation),
        "residual_params": _describe(model.observation.params),
        "covariates": {
            name: [
                [term, float(model.held[name][term]) if term in model.held[name] else None]
                for term in design.terms
            ]
            for name, design in model.designs.items()
        },
        "candidates": terms,
        "blocks": [[names[j] for j in block] for block in model.blocks],
        "priors": sorted([*model.checked_priors.given, *["corr"] * bool(model.checked_priors.lkj)]),
    }
    return groups | {"model": xr.Dataset({"spec": ((), json.dumps(spec))})}


def read_spec(groups: Mapping[str, xr.Dataset]) -> dict[str, Any]:
    """The stored choices, in the present format."""
    spec: dict[str, Any] = {"grouped": [], "levels": [], "outputs": [], "output_of": {}}
    spec |= json.loads(groups["model"]["spec"].item())
    if spec.get("format", 1) == 1:
        # Its cells were fitted as they stand, -99 and - among them, so they are read so again.
        spec |= {"verbatim": True, "reader": {}, "alleles": "", "reasons": {}}
    return spec if "observations" in spec else spec | {"observations": single_output(spec)}


def read_data(groups: Mapping[str, xr.Dataset]) -> Data:
    """The stored data."""
    spec = read_spec(groups)
    records, *tables = whole = [unpack(groups[f"table_{at}"]) for at in range(spec["tables"])]
    keyed: list[tuple[str | None, pd.DataFrame]] = [(None, each) for each in tables]
    keyed += [(key, unpack(groups[f"grouped_{at}"])) for at, key in enumerate(spec["grouped"])]
    data = Data._of_records(
        records, None if spec["events"] else spec["names"], keyed, spec["verbatim"]
    )
    unobserved = tuple(
        unpack(groups[name]) if (name := f"unobserved_{at}") in groups else table.iloc[:0]
        for at, table in enumerate(whole)
    )
    data.covariates = replace(data.covariates, unobserved=unobserved, alleles=spec["alleles"])
    data.left_out = LeftOut(spec["left_out"], spec["reasons"])
    data.reader = EventReader(**spec["reader"])
    return data.with_outputs(spec["outputs"], spec["output_of"]) if spec["outputs"] else data


def _read_levels(groups: Mapping[str, xr.Dataset]) -> list[Level]:
    levels = []
    for at, each in enumerate(read_spec(groups)["levels"]):
        kinship, params = None, [name for block in each["blocks"] for name in block]
        if (stored := groups.get(f"kinship_{at}")) is not None:
            labels = stored["label"].to_numpy()
            kinship = pd.DataFrame(stored["value"].to_numpy(), labels, labels, copy=False)
        levels.append(Level(each["by"], params, kinship=kinship, covariance=each["blocks"]))
    return levels


def rebuild(
    groups: Mapping[str, xr.Dataset],
    data: Data,
    template: Template,
    residual: Residual | None,
    priors: Mapping[str, Any] | None,
) -> Model:
    """The model, given the parts of it that are code. Only starts and random effects may differ."""
    spec = read_spec(groups)
    if not isinstance(template, Template):
        raise ValueError(f"template must be a Template, not {type(template).__name__}.")
    residual = rebuild_residual(spec["observations"], residual, spec["output_of"])

    def essence(params: Mapping[str, Any]) -> list[Any]:
        return [
            (name, *(each.get(key) for key in _FIXED), None if each["estimate"] else each["start"])
            for name, each in params.items()
        ]

    def compare(what: str, saved: Any, given: Any) -> None:
        if saved != given:
            raise ValueError(
                f"This is a different template from the saved {spec['template']}: its {what} "
                f"were {saved}, not {given}."
            )

    compare("parameters", essence(spec["params"]), essence(_describe(template.params)))
    compare("constants", spec["constants"], template.constants)
    params = {
        name: replace(each, random=spec["params"][name]["random"])
        for name, each in template.params.items()
    }
    model = Model(
        template.replace(**params),
        data,
        covariates={name: dict(terms) for name, terms in spec["covariates"].items()},
        candidates=spec["candidates"],
        residual=residual,
        covariance=spec["blocks"],
        levels=_read_levels(groups),
        priors={
            key: value for key, value in (priors or {}).items() if key not in ("inclusion", "slab")
        },
    )
    kinds = [x["name"] for x in spec["observations"]], essence(spec["residual_params"])
    own = model.observation
    compare("residual", kinds, ([x.model.name for x in own.parts], essence(_describe(own.params))))
    if lacking := set(spec["priors"]) - {*model.checked_priors.given, *(priors or ())}:
        raise ValueError(
            f"The fit had priors on {listing(sorted(lacking))}: pass them back as priors=."
        )
    return model
