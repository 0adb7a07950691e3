"""What a table's columns are, judged mainly by their values, and how they link its rows."""

import dataclasses
import re
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ed_jax.core.errors import InputError
from ed_jax.data.links import MIN_GROUPS, Links, by_ids
from ed_jax.data.spec import DataSpec
from ed_jax.data.tables.labels import category_keys
from ed_jax.data.tables.table import MISSING_NUMBER, Table, plain

_ID = re.compile(
    r"(?i:(.*[\W_])?(id|[gu]uid)|id[\W_].*|(patient|subject|participant|user|customer|client"
    r"|speaker|household|person)[\W_]?(id|no\.?|nr\.?|number|code|name|#)?)|.*[a-z](Id|ID)"
)
_ROW_NUMBER = re.compile(r"idx|index|key|row|no|nr")
_UNNAMED = re.compile(r"(unnamed\d+|indexlevel\d+)?")
_TIME = re.compile(r"date|(date)?time|timestamp|year|month|week|day|period|.*(date|timestamp)")
_DATE = r"(?i)^(\d{1,4}[-./ ](\d\d?|[a-z]{3,9})[-./ ]\d{2,4}|\d{4}-\d\d|[a-z]{3,9} \d\d?,? \d{4})"
_CLOCK = r"(?i)(?P<h>\d\d?):(?P<m>\d\d):?(?P<s>\d?\d?)[.\d]* ?(?P<half>[ap]m|)"
_FORMATS = ("d-m-y", "m-d-y", "d-b-y", "Y-m-d", "d-m-Y", "m-d-Y", "d-b-Y", "b-d-Y", "Y-m")
_NEAR_NUMBER = r"^[<>≤≥~]?=? ?[-+−]?[\d.,]*\d ?(-|[^\d\s-][^\d\s]{0,7})?$"


def is_id_name(name: str) -> bool:
    """Whether it is like `id`, `store_id` or `patient`."""
    return bool(_ID.fullmatch(name))


def role_of(table: Table, index: int) -> str:
    """`id`, `row number`, `date`, `number` or `words`."""
    name, (values, wrong) = table.names[index], table.numbers(index)
    numbers = values[~np.isnan(values)]
    whole = bool((numbers == numbers.round()).all())
    if is_id_name(name) and (whole or wrong.any()):
        return "id"
    if not wrong.any():
        unique = whole and len(numbers) == len(table) == len(np.unique(numbers))
        named = (unique and _ROW_NUMBER.fullmatch(plain(name))) or _UNNAMED.fullmatch(plain(name))
        steps = np.diff(numbers)  # A counter in the file's order may skip rows that were removed.
        counts = unique and len(steps) >= 20 and steps.min() == np.median(steps) == 1
        return "row number" if counts or (named and whole and len(numbers)) else "number"
    cells = table.texts(index)
    cells = cells.filter(pc.invert(pc.is_in(pc.utf8_lower(cells), pa.array(MISSING_NUMBER))))
    if pc.mean(pc.match_substring_regex(cells[:10_000], _DATE)).as_py() > 0.9:
        return "date"
    near = cells.filter(pc.match_substring_regex(cells, _NEAR_NUMBER))
    if 2 * max(len(near), len(numbers)) > len(cells) and pc.count_distinct(cells).as_py() > 10:
        return "number"
    stems = pc.replace_substring_regex(codes := pc.unique(cells), r"^[\da-f-]{12,}$|\d+$", "")
    return "id" if len(codes) >= 20 and len(pc.unique(stems)) == 1 else "words"  # `P17`, a hash.


def find_links(table: Table, roles: Mapping[int, str], spec: DataSpec) -> Links:
    """By the columns that `spec` names, or else by those that `roles` suggest."""
    auto = spec.split == "auto" and not (spec.group_column or spec.time_column)
    guessed = [i for i in roles if roles[i] == "id" and (auto or spec.split == "group")]
    ids = {}
    for i in [table.find(spec.group_column, "data.group_column")] if spec.group_column else guessed:
        keys, codes = category_keys(table, i)  # A row with no id is on its own.
        ids[table.names[i]] = np.where(keys[codes] == "", -1 - np.arange(len(table)), codes)
    links = by_ids(len(table), ids, asked=bool(spec.group_column))
    if spec.time_column:
        index = table.find(spec.time_column, "data.time_column")
        if np.isnan(times := _times(table, index)).any():
            raise InputError(
                f"{table.at(int(np.isnan(times).argmax()))}: {table.names[index]} is no date or "
                "number. Write it like 2026-01-31, or change data.time_column."
            )
        return dataclasses.replace(links, times=times, clock=table.names[index])
    for i, role in roles.items() if auto or spec.split == "time" else ():
        if role == "date" or (role != "words" and _TIME.fullmatch(plain(table.names[i]))):
            times, names = _times(table, i), list(map(plain, table.names))
            for part in ("month", "day") if names[i] == "year" else ():
                times = 100 * times + (
                    np.nan_to_num(table.numbers(names.index(part))[0]) if part in names else 0
                )
            # Hours and months that start again also rise at most steps.
            ordered = _order(times) >= (0.9 if role == "date" else 1)
            if (ordered or (role == "date" and not auto)) and len(np.unique(times)) >= MIN_GROUPS:
                times = np.nan_to_num(times, nan=-np.inf)
                return dataclasses.replace(links, times=times, clock=table.names[i])
    return links


def _order(times: np.ndarray) -> float:
    """The share of the steps that go the commoner way."""
    steps = np.sign(np.diff(times[~np.isnan(times)]))
    return max((steps > 0).sum(), (steps < 0).sum()) / max(np.count_nonzero(steps), 1)


def _times(table: Table, index: int) -> np.ndarray:
    """Of the ways to read a date, that which reads most cells, and then puts most in order."""
    values, wrong = table.numbers(index)
    if not wrong.any():
        return values
    cells = table.texts(index)
    days = pc.replace_substring_regex(cells, r"[T ,]+\d\d?:.*", "")
    coded = pc.replace_substring_regex(days, r"[./, ]+", "-").combine_chunks().dictionary_encode()
    readings = []
    for form in _FORMATS:
        read = pc.strptime(coded.dictionary, "%" + form.replace("-", "-%"), "s", error_is_null=True)
        readings.append(
            read.cast(pa.int64()).cast(pa.float64()).take(coded.indices).to_numpy(False)
        )
    times = max(readings, key=lambda x: (np.isfinite(x).sum(), _order(x)))
    clock = pc.extract_regex(cells, _CLOCK).combine_chunks()
    hour, minute, second = (
        pc.utf8_lpad(clock.field(i), 1, "0").cast("f8").to_numpy() for i in range(3)
    )
    half = pc.utf8_lower(clock.field("half")).to_numpy(False)
    hour = np.where(half == "", hour, hour % 12 + 12 * (half == "pm"))
    return times + 3600 * hour + 60 * minute + second
