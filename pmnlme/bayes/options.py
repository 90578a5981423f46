"""The arguments of ``pm.sample``, as `sample` can honour them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from pmnlme.runtime.messages import listing
from pmnlme.runtime.pymc_internals import resolve_backend_compile_kwargs
from pmnlme.runtime.pytensor_internals import is_jitted
from pmnlme.runtime.running import processors

_INSTEAD = "For that, call pm.sample on to_pymc(model)."


@dataclass(frozen=True)
class Options:
    """`passed` goes to ``pm.sample``; the rest is what `sample` does around that call."""

    passed: Mapping[str, Any]
    var_names: list[str]
    initvals: list[dict[str, Any]]  # one for each chain
    log_likelihood: str | None
    log_prior: Any
    check: bool

    @classmethod
    def read(cls, given: Mapping[str, Any], log_likelihood: str | None, candidates: bool) -> Self:
        """Refuse what cannot work, before anything is sampled."""
        # For blas_cores None is a choice. For the others it asks for the default.
        passed = {k: v for k, v in given.items() if v is not None or k == "blas_cores"}
        chains = passed.setdefault("chains", 4)
        # PyMC would take half of the machine's processors, whichever of them it may use.
        passed.setdefault("cores", processors())
        for key, least in (("draws", 1), ("tune", 0), ("chains", 1), ("cores", 1)):
            value = passed.get(key, least if key == "tune" else None)
            if not isinstance(value, int | np.integer) or value < least:
                raise ValueError(f"{key} must be a whole number, at least {least}; not {value!r}.")
        passed["cores"] = min(passed["cores"], chains)
        for key, why in (
            ("step", "a step belongs to a pm.Model, and sample builds its own"),
            ("trace", "it reshapes the draws in memory"),
        ):
            if key in passed:
                raise ValueError(f"sample does not take {key}: {why}. {_INSTEAD}")
        if not passed.get("return_inferencedata", True):
            raise ValueError(f"sample does not take return_inferencedata=False. {_INSTEAD}")

        nuts = [passed.pop(key, {}) for key in ("nuts", "nuts_sampler_kwargs")]
        nuts.append({key: passed.pop(key) for key in ["target_accept"] if key in passed})
        passed["nuts"] = {key: value for each in nuts for key, value in each.items()}
        if len(passed["nuts"]) < sum(map(len, nuts)):
            raise ValueError("A setting of NUTS is given twice. Give each once, in nuts={...}.")
        passed["compile_kwargs"] = resolve_backend_compile_kwargs(
            passed.pop("backend", None), passed.get("compile_kwargs")
        )
        initvals = passed.pop("initvals", {})
        by_chain = not isinstance(initvals, Mapping)
        if by_chain and len(initvals) != chains:
            raise ValueError(f"initvals must be one dict, or one for each of the {chains} chains.")
        passed["nuts_sampler"] = _sampler(passed, by_chain, candidates)

        stored = dict(passed.pop("idata_kwargs", {}))
        if "log_likelihood" in stored:
            log_likelihood = (
                (log_likelihood or "observation") if stored.pop("log_likelihood") else None
            )
        if stored.pop("save_warmup", False):
            passed["discard_tuned_samples"] = False
        log_prior = False if candidates else stored.pop("log_prior", False)
        if passed["nuts_sampler"] == "nutpie" and stored.pop("include_transformed", False):
            passed["idata_kwargs"] = {"include_transformed": True}
        if wrong := [key for key, value in stored.items() if value]:
            raise ValueError(f"sample cannot honour {listing(wrong)} in idata_kwargs. {_INSTEAD}")
        names = passed.pop("var_names", [])
        return cls(
            passed | {"compute_convergence_checks": False},
            [names] if isinstance(names, str) else list(names),
            [dict(each or {}) for each in (initvals if by_chain else [initvals] * chains)],
            log_likelihood,
            log_prior,
            bool(passed.get("compute_convergence_checks", True)),
        )


def _sampler(passed: Mapping[str, Any], starts_by_chain: bool, candidates: bool) -> str:
    """nutpie, unless something needs PyMC's own NUTS."""
    needs = {
        "candidates": candidates,
        "init": passed.get("init", "auto") != "auto",
        "callback": "callback" in passed,
        "initvals for each chain": starts_by_chain,
        "this backend": not is_jitted(passed["compile_kwargs"].get("mode")),
    }
    if candidates and needs["init"]:
        raise ValueError(
            "init has no use with candidates: NUTS starts from the quick fit's scales."
        )
    reasons = [reason for reason, needed in needs.items() if needed]
    sampler = passed.get("nuts_sampler", "pymc" if reasons else "nutpie")
    if sampler != "pymc" and reasons:
        raise ValueError(
            f"nuts_sampler={sampler!r} cannot be used with {' or '.join(reasons)}. Leave it out."
        )
    return sampler
