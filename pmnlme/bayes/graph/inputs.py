"""The data of a generated model. What is offered as ``pm.Data`` is in the user's own units.

An array is offered only if ``pm.set_data`` on it alone gives the right model. So a column that is
read in two ways is a constant, and so are times that doses or earlier errors are measured from.
"""

from collections import Counter
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

from pmnlme.bayes.names import identifier, variable_name
from pmnlme.data.design import Design
from pmnlme.model.graph import arrays
from pmnlme.model.model import Model
from pmnlme.runtime.arrays import Array

_BY_ROW = {"time": "time", "subject": "subject_index", "response": "response"}
_LARGE = 1_000_000  # values from which a matrix is held in single precision, if that is exact


class Inputs:
    """Registers a model's data in the PyMC model that is being built, under names not `taken`."""

    def __init__(self, model: Model, taken: set[str]) -> None:
        self._model, self._taken, self._terms = model, {*taken, *_BY_ROW.values()}, dict[str, Any]()
        terms = {
            (term, column)
            for design in model.designs.values()
            for term in design.terms
            for column in (design.formulas[term].columns if term in design.formulas else [term])
        }
        self._readers = Counter(
            [
                *(column for _, column in terms),
                *{*model.template.columns, *model.observation.columns},
            ]
        )

    def term(self, design: Design, number: int) -> Any:
        """One term's values (subject, column)."""
        term, at = design.terms[number], design.columns([number])
        if term not in self._terms:
            values, name = design.by_subject(at).astype(float), self._name(term)
            if term in self._readers and not self._alone(term):
                self._terms[term] = pt.constant(values)
            elif len(at) == 1:
                self._terms[term] = pm.Data(name, values[:, 0], dims="subject")[:, None]
            else:
                pm.modelcontext(None).add_coord(f"{name}_level", design.labels[at])
                self._terms[term] = pm.Data(name, values, dims=("subject", f"{name}_level"))
        return self._terms[term]

    def candidates(self, name: str, design: Design, dims: tuple[str, str]) -> Any:
        """The candidates' values (unit, column)."""
        small = design.values.size > _LARGE and np.can_cast(design.values.dtype, np.float32)
        values = design.values.astype(np.float32 if small else float)
        data = pytensor.shared(values, name, borrow=True)
        if design.groups is not None:
            pm.modelcontext(None).add_coord(dims[0], range(len(values)))
        pm.modelcontext(None).register_data_var(data, dims=dims)
        return data

    def rows(self) -> dict[str, Any]:
        """The inputs of the curve and of the observation model."""
        model = self._model
        values, reads = arrays(model.rows), set(model.graphs.density.reads) - {"segment"}
        columns = {key: key.removeprefix("column ") for key in reads if key.startswith("column ")}
        offered = {} if model.rows.censored.any() else {"response": "response"}
        if offered and reads <= {*_BY_ROW, *columns} and all(map(self._alone, columns.values())):
            offered = _BY_ROW | {key: self._name(column) for key, column in sorted(columns.items())}
        return {
            key: self._by_row(offered[key], value) if key in offered else pt.constant(value)
            for key, value in values.items()
        }

    def _by_row(self, name: str, values: Array) -> Any:
        return pm.Data(variable_name(name, self._model.params), values, dims="obs")

    def _alone(self, column: str) -> bool:
        designs = self._model.candidate_designs.values()
        return self._readers[column] == 1 and not any(column in x.terms for x in designs)

    def _name(self, label: str) -> str:
        self._taken.add(name := variable_name(identifier(label).strip("_") or "x", self._taken))
        return name
