"""The largest problems that are accepted, checked before anything is allocated."""

LIMITS = {
    "subjects": 1_000_000,
    "observations": 20_000_000,
    "candidates": 5_000_000,
    "candidate values (subjects times candidates)": 4_000_000_000,
    "random effects": 20,
    "labels in a kinship": 10_000,
    "effects of kinships and crossed levels": 10_000,
    "entries in the dense part of the levels": 200_000_000,
    "expanded doses": 20_000_000,
}


def check_size(what: str, count: float) -> None:
    """Refuse a count above its stated limit."""
    if count > LIMITS[what]:
        raise ValueError(f"{count:,.0f} {what} is past the limit of {LIMITS[what]:,}.")


def check_candidates(subjects: int, candidates: int) -> None:
    """Refuse a candidate matrix above either of its limits."""
    check_size("candidates", candidates)
    check_size("candidate values (subjects times candidates)", subjects * candidates)
