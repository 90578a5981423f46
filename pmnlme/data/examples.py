"""Classic data sets that come with the package."""

from importlib.resources import files

import pandas as pd

from pmnlme.runtime.messages import listing

_CREDITS = {
    "theophylline": "Upton, via Boeckmann, Sheiner and Beal (1994); Theoph in R's datasets package",
    "soybean": "Davidian and Giltinan (1995); Soybean in R's nlme package",
    "orange": "Draper and Smith (1998); Orange in R's datasets package",
    "phenobarbital": "Grasela and Donn (1985); from R's nlmixr2data package",
}


def load_data(name: str) -> pd.DataFrame:
    """A public data set, with its source in ``attrs["credit"]``.

    Parameters
    ----------
    name
        ``"theophylline"``: 12 people after one oral dose (Upton, via Boeckmann, Sheiner and Beal
        1994). ``"soybean"``: leaf weight in 48 plots (Davidian and Giltinan 1995). ``"orange"``:
        the girth of 5 trees (Draper and Smith 1998). ``"phenobarbital"``: event records of 59
        newborns (Grasela and Donn 1985).
    """
    if name not in _CREDITS:
        raise ValueError(f"name must be one of {listing(_CREDITS)}, not {name!r}.")
    with (files("pmnlme.data") / "datasets" / f"{name}.csv").open("rb") as file:
        table = pd.read_csv(file)
    table.attrs["credit"] = _CREDITS[name]
    return table
