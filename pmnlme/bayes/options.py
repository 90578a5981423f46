"""The arguments of ``pm.sample``, as `sample` can honour them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from pmnlme.runtime.messages import listing
from pmnlme.runtime.pymc_internals import resolve_backend_compile_kwargs
from pmnlme.runtime.pytensor_internals import is_jitted

_INSTEAD = "For that, call pm.sample on to_pymc(model)."
_DRAWS = 1000
# The arguments that mean the same to every step method, and those that ask for NUTS.
_GENERAL = {
    *("draws", "tune", "chains", "cores", "blas_cores", "mp_ctx", "callback"),
    *("progressbar", "progressbar_theme", "quiet", "discard_tuned_samples", "keep_warning_stat"),
}
_NUTS = {
    *("target_accept", "max_treedepth", "nuts", "nuts_sampler", "nuts_sampler_kwargs"),
    *("init", "n_init", "jitter_max_retries", "backend", "compile_kwargs"),
}


@dataclass(frozen=True)
class Options:
    """`passed` goes to ``pm.sample``; the rest is what `sample` does around that call."""

    passed: Mapping[str, Any]
    automatic: bool  # whether to go on until the chains have converged
    nuts: bool
    var_names: list[str]
    initvals: list[dict[str, Any]]  # one for each chain
    log_likelihood: str | None
    check: bool

    @classmethod
    def read(
        cls, given: Mapping[str, Any], log_likelihood: str | None, candidates: bool, edited: bool
    ) -> Self:
        """Refuse what cannot work, before anything is sampled."""
        # For blas_cores None is a choice. For the others it asks for the default.
        passed = {k: v for k, v in given.items() if v is not None or k == "blas_cores"}
        automatic = "draws" not in passed
        passed = {"draws": _DRAWS, "chains": 4} | passed
        for key, least in (("draws", 1), ("tune", 0), ("chains", 1), ("cores", 1)):
            if not isinstance(value := passed.get(key, least), int | np.integer) or value < least:
                raise ValueError(f"{key} must be a whole number, at least {least}; not {value!r}.")
        for key, why in (
            ("step", "it chooses the steps itself"),
            ("trace", "it reshapes the draws in memory"),
        ):
            if key in passed:
                raise ValueError(f"sample does not take {key}: {why}. {_INSTEAD}")
        if not passed.pop("return_inferencedata", True):
            raise ValueError(f"sample does not take return_inferencedata=False. {_INSTEAD}")
        if passed.get("init") == "auto":
            del passed["init"]
        initvals, chains = passed.pop("initvals", {}), passed["chains"]
        by_chain = not isinstance(initvals, Mapping)
        if by_chain and len(initvals) != chains:
            raise ValueError(f"initvals must be one dict, or one for each of the {chains} chains.")
        names, check = (
            passed.pop("var_names", []),
            bool(passed.pop("compute_convergence_checks", True)),
        )

        stored = dict(passed.pop("idata_kwargs", {}))
        if "log_likelihood" in stored:
            wanted = stored.pop("log_likelihood")
            log_likelihood = (log_likelihood or "observation") if wanted else None
        if stored.pop("save_warmup", False):
            passed["discard_tuned_samples"] = False
        stored.pop("log_prior", None)  # it is always stored
        transformed = not candidates and stored.pop("include_transformed", False)
        if unknown := set(passed) - _GENERAL - _NUTS:
            raise ValueError(f"sample has no argument {listing(sorted(unknown))}.")
        if nuts := edited or transformed or not _GENERAL.issuperset(passed):
            passed = _for_nuts(passed, by_chain, candidates)
            if transformed and passed["nuts_sampler"] == "nutpie":
                passed["idata_kwargs"], transformed = {"include_transformed": True}, False
        if wrong := [
            key
            for key, value in (
                stored | {"include_transformed": transformed or stored.get("include_transformed")}
            ).items()
            if value
        ]:
            raise ValueError(f"sample cannot honour {listing(wrong)} in idata_kwargs. {_INSTEAD}")
        return cls(
            passed | {"compute_convergence_checks": False},
            automatic,
            nuts,
            [names] if isinstance(names, str) else list(names),
            [dict(each or {}) for each in (initvals if by_chain else [initvals] * chains)],
            log_likelihood,
            check,
        )


def _for_nuts(given: Mapping[str, Any], starts_by_chain: bool, candidates: bool) -> dict[str, Any]:
    """With the settings of NUTS in one place, and on nutpie unless something needs PyMC's own."""
    passed = dict(given)
    nuts = [passed.pop(key, {}) for key in ("nuts", "nuts_sampler_kwargs")]
    nuts.append({key: passed.pop(key) for key in ["target_accept"] if key in passed})
    passed["nuts"] = {key: value for each in nuts for key, value in each.items()}
    if len(passed["nuts"]) < sum(map(len, nuts)):
        raise ValueError("A setting of NUTS is given twice. Give each once, in nuts={...}.")
    passed["compile_kwargs"] = resolve_backend_compile_kwargs(
        passed.pop("backend", None), passed.get("compile_kwargs")
    )
    needs = {
        "candidates": candidates,
        "init": "init" in passed,
        "callback": "callback" in passed,
        "initvals for each chain": starts_by_chain,
        "this backend": not is_jitted(passed["compile_kwargs"].get("mode")),
    }
    if candidates and needs["init"]:
        raise ValueError(
            "init has no use with candidates: NUTS starts from the quick fit's scales."
        )
    reasons = [reason for reason, needed in needs.items() if needed]
    sampler = passed.setdefault("nuts_sampler", "pymc" if reasons else "nutpie")
    if sampler != "pymc" and reasons:
        raise ValueError(
            f"nuts_sampler={sampler!r} cannot be used with {' or '.join(reasons)}. Leave it out."
        )
    return passed
