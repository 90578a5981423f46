"""Any table as a netCDF group and back, with the types that decide how its columns are read."""

import json

import numpy as np
import pandas as pd
import xarray as xr

_WHOLE = ("int64", "uint64")  # labels such as 19-digit IDs do not survive as floats


def pack(table: pd.DataFrame) -> xr.Dataset:
    """A block of numbers and a block of coded text; the table's names are data, not netCDF's."""
    table = table.infer_objects()
    for at, kind in enumerate(table.dtypes):
        if kind.kind in "biuf" and not isinstance(kind, np.dtype):
            column = table.iloc[:, at]
            blank = {"b": "boolean"}.get(kind.kind, "float64")
            table.isetitem(at, column.astype(blank if column.hasnans else kind.numpy_dtype))
    numeric = np.array([kind.kind in "biuf" for kind in table.dtypes], dtype=bool)
    numbers, text = table.loc[:, numeric], table.loc[:, ~numeric]
    types = [str(kind) for kind in numbers.dtypes]
    integers = np.empty((len(table), sum(kind in _WHOLE for kind in types)), dtype=np.int64)
    for to, at in enumerate(at for at, kind in enumerate(types) if kind in _WHOLE):
        integers[:, to] = numbers.iloc[:, at].to_numpy().view(np.int64)

    # Each distinct word is held once: a string for every cell would dwarf the numbers.
    codes, words = np.empty(text.shape, dtype=np.int32), []
    for at, (_, column) in enumerate(text.items()):
        try:
            codes[:, at], distinct = pd.factorize(column)
        except TypeError:  # cells such as lists
            codes[:, at], distinct = pd.factorize(column.astype("str"))
        words.append(list(map(str, np.asarray(distinct, dtype=object))))
    layout = {
        "columns": list(map(str, table.columns)),
        "numeric": numeric.tolist(),
        "types": types,
        "words": words,
        "levels": {
            str(name): list(map(str, np.asarray(column.cat.categories, dtype=object)))
            for name, column in text.items()
            if column.dtype == "category"
        },
    }
    index = table.index
    labels = index.to_numpy() if index.dtype.kind == "i" else np.array([*map(str, index)], object)
    return xr.Dataset(
        {
            "numbers": (("row", "number"), numbers.to_numpy(float, na_value=np.nan)),
            "integers": (("row", "integer"), integers),
            "text": (("row", "word"), codes),
            "label": ("row", labels),
            "layout": ((), json.dumps(layout)),
        }
    )


def unpack(node: xr.Dataset) -> pd.DataFrame:
    """The table that `pack` was given."""
    layout = json.loads(node["layout"].item())
    numbers, text, integers = (
        iter(node[key].to_numpy().T) for key in ("numbers", "text", "integers")
    )
    whole = _WHOLE if "words" in layout else _WHOLE[:1]
    if "words" in layout:  # format 1 holds the cells themselves
        coded = zip(layout["words"], text, strict=True)
        text = (np.array([*words, ""], dtype=object)[codes] for words, codes in coded)
    types, columns = iter(layout["types"]), []
    for name, numeric in zip(layout["columns"], layout["numeric"], strict=True):
        if numeric:
            kind, values = next(types), next(numbers)
            columns.append(pd.Series(next(integers) if kind in whole else values).astype(kind))
        else:
            words = pd.Series(next(text), dtype="str").replace("", np.nan)
            levels = layout["levels"].get(name)
            columns.append(words if levels is None else words.astype(pd.CategoricalDtype(levels)))
    table = (
        pd.concat(columns, axis=1, keys=layout["columns"])
        if columns
        else pd.DataFrame(index=range(node.sizes["row"]), columns=pd.Index([], dtype="str"))
    )
    return table.set_axis(node["label"].to_numpy())
