"""What a table's columns are, judged mainly by their values, and how they link its rows."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ed_jax.core.errors import InputError
from ed_jax.data import missing
from ed_jax.data.links import MIN_GROUPS, Links, by_ids
from ed_jax.data.spec import DataSpec
from ed_jax.data.tables.categories import category_keys
from ed_jax.data.tables.table import Table, plain

Role = Literal["id", "row number", "date", "number", "words"]

# These four match the names of columns, and the patterns after them match cells.
_ID = re.compile(
    r"(?i:(.*[\W_])?(id|[gu]uid)|id[\W_].*|(patient|subject|participant|user|customer|client"
    r"|speaker|household|person)[\W_]?(id|no\.?|nr\.?|number|code|name|#)?)|.*[a-z](Id|ID)"
)
_ROW_NUMBER = re.compile(r"idx|index|key|row|no|nr")
_UNNAMED = re.compile(r"(unnamed\d+|indexlevel\d+)?")
_TIME = re.compile(r"date|(date)?time|timestamp|year|month|week|day|period|.*(date|timestamp)")

_DATE = r"(?i)^(\d{1,4}[-./ ](\d\d?|[a-z]{3,9})[-./ ]\d{2,4}|\d{4}-\d\d|[a-z]{3,9} \d\d?,? \d{4})"
_CLOCK = r"(?i)(?P<h>\d\d?):(?P<m>\d\d):?(?P<s>\d?\d?)[.\d]* ?(?P<half>[ap]m|)"
_DATE_FORMATS = ("d-m-y", "m-d-y", "d-b-y", "Y-m-d", "d-m-Y", "m-d-Y", "d-b-Y", "b-d-Y", "Y-m")
# A number with a bound or a unit, such as `<0.5` or `7 lb`.
_NEAR_NUMBER = r"^[<>≤≥~]?=? ?[-+−]?[\d.,]*\d ?(-|[^\d\s-][^\d\s]{0,7})?$"


def is_id_name(name: str) -> bool:
    """Returns whether a column's name is like `id`, `store_id` or `patient`."""
    return bool(_ID.fullmatch(name))


def role_of(table: Table, index: int) -> Role:
    """Judges what a column holds."""
    name = table.names[index]
    values, invalid = table.numbers(index)
    numbers = values[~np.isnan(values)]
    whole = bool((numbers == numbers.round()).all())
    if is_id_name(name) and (whole or invalid.any()):
        return "id"
    if invalid.any():
        return _role_of_texts(table.texts(index), len(numbers))
    if whole and _counts_rows(name, numbers, len(table)):
        return "row number"
    return "number"


def _counts_rows(name: str, numbers: np.ndarray, num_rows: int) -> bool:
    """Returns whether a column of whole numbers only numbers the rows."""
    if len(numbers) == 0:
        return False
    if _UNNAMED.fullmatch(plain(name)):
        return True
    one_for_each_row = len(numbers) == num_rows == len(np.unique(numbers))
    if not one_for_each_row:
        return False
    if _ROW_NUMBER.fullmatch(plain(name)):
        return True
    steps = np.diff(numbers)  # A counter in the file's order may skip rows that were removed.
    return bool(len(steps) >= 20 and steps.min() == np.median(steps) == 1)


def _role_of_texts(cells: pa.ChunkedArray, num_numbers: int) -> Role:
    """Judges a column in which only `num_numbers` cells are numbers, and some are not."""
    is_missing = pc.is_in(pc.utf8_lower(cells), pa.array(missing.IN_NUMBERS))
    cells = cells.filter(pc.invert(is_missing))
    share_of_dates = pc.mean(pc.match_substring_regex(cells[:10_000], _DATE)).as_py()
    if share_of_dates > 0.9:
        return "date"
    near_numbers = cells.filter(pc.match_substring_regex(cells, _NEAR_NUMBER))
    mostly_numbers = 2 * max(len(near_numbers), num_numbers) > len(cells)
    if mostly_numbers and pc.count_distinct(cells).as_py() > 10:
        return "number"
    # Ids such as `P17` and hashes are all alike once their digits are taken away.
    distinct_cells = pc.unique(cells)
    stems = pc.replace_substring_regex(distinct_cells, r"^[\da-f-]{12,}$|\d+$", "")
    if len(distinct_cells) >= 20 and len(pc.unique(stems)) == 1:
        return "id"
    return "words"


def find_links(table: Table, roles: Mapping[int, Role], spec: DataSpec) -> Links:
    """Finds the ids that rows share and their order in time.

    The columns are those that `spec` names, or else those that `roles` suggest.
    """
    auto = spec.split == "auto" and not (spec.group_column or spec.time_column)
    if spec.group_column:
        id_columns = [table.find(spec.group_column, "data.group_column")]
    elif auto or spec.split == "group":
        id_columns = [index for index, role in roles.items() if role == "id"]
    else:
        id_columns = []
    ids = {table.names[index]: _id_codes(table, index) for index in id_columns}
    links = by_ids(len(table), ids, asked=bool(spec.group_column))

    if spec.time_column:
        index = table.find(spec.time_column, "data.time_column")
        times = _required_times(table, index)
        return dataclasses.replace(links, times=times, clock=table.names[index])
    if auto or spec.split == "time":
        for index, role in roles.items():
            guessed = _times_if_clock(table, index, role, asked=not auto)
            if guessed is not None:
                return dataclasses.replace(links, times=guessed, clock=table.names[index])
    return links


def _id_codes(table: Table, index: int) -> np.ndarray:
    """Numbers a column's ids. Each row with no id gets a negative number of its own."""
    keys, codes = category_keys(table, index)
    return np.where(keys[codes] == "", -1 - np.arange(len(table)), codes)


def _required_times(table: Table, index: int) -> np.ndarray:
    times = _read_times(table, index)
    unreadable = np.isnan(times)
    if unreadable.any():
        raise InputError(
            f"{table.at(int(unreadable.argmax()))}: {table.names[index]} is no date or "
            "number. Write it like 2026-01-31, or change data.time_column."
        )
    return times


def _times_if_clock(table: Table, index: int, role: Role, asked: bool) -> np.ndarray | None:
    """Returns each row's time if the column can order the rows, and otherwise None.

    The rows must be in its order already, unless it holds dates and a split by time was `asked`.
    """
    name = plain(table.names[index])
    named_as_time = role != "words" and _TIME.fullmatch(name)
    if role != "date" and not named_as_time:
        return None
    times = _read_times(table, index)
    if name == "year":
        times = _with_month_and_day(table, times)
    if role == "date":
        usable = asked or _share_in_order(times) >= 0.9
    else:
        # Hours and months that start again also rise at most steps, so all must be in order.
        usable = _share_in_order(times) >= 1
    if usable and len(np.unique(times)) >= MIN_GROUPS:
        return np.nan_to_num(times, nan=-np.inf)
    return None


def _with_month_and_day(table: Table, years: np.ndarray) -> np.ndarray:
    """Returns numbers such as 20260131, with the columns `month` and `day` where they exist."""
    names = [plain(name) for name in table.names]
    times = years
    for part in ("month", "day"):
        times = 100 * times
        if part in names:
            times = times + np.nan_to_num(table.numbers(names.index(part)).values)
    return times


def _share_in_order(times: np.ndarray) -> float:
    """Returns the share of the steps from row to row that go the commoner way."""
    steps = np.sign(np.diff(times[~np.isnan(times)]))
    return max((steps > 0).sum(), (steps < 0).sum()) / max(np.count_nonzero(steps), 1)


def _read_times(table: Table, index: int) -> np.ndarray:
    """Reads numbers as they are, and dates as seconds. A cell that is neither becomes NaN."""
    values, invalid = table.numbers(index)
    if not invalid.any():
        return values
    cells = table.texts(index)
    return _read_days(cells) + _seconds_since_midnight(cells)


def _read_days(cells: pa.ChunkedArray) -> np.ndarray:
    """Reads dates in the format that reads most cells, and of those puts most in order."""
    days = pc.replace_substring_regex(cells, r"[T ,]+\d\d?:.*", "")
    coded = pc.replace_substring_regex(days, r"[./, ]+", "-").combine_chunks().dictionary_encode()
    readings = []
    for date_format in _DATE_FORMATS:
        pattern = "%" + date_format.replace("-", "-%")
        dates = pc.strptime(coded.dictionary, pattern, "s", error_is_null=True)
        seconds = dates.cast(pa.int64()).cast(pa.float64())
        readings.append(seconds.take(coded.indices).to_numpy(zero_copy_only=False))
    return max(readings, key=lambda times: (np.isfinite(times).sum(), _share_in_order(times)))


def _seconds_since_midnight(cells: pa.ChunkedArray) -> np.ndarray:
    clock = pc.extract_regex(cells, _CLOCK).combine_chunks()
    hour, minute, second = (
        pc.utf8_lpad(clock.field(part), 1, "0").cast("f8").to_numpy() for part in ("h", "m", "s")
    )
    half = pc.utf8_lower(clock.field("half")).to_numpy(zero_copy_only=False)
    hour_of_24 = hour % 12 + np.where(half == "pm", 12, 0)
    hour = np.where(half == "", hour, hour_of_24)
    return 3600 * hour + 60 * minute + second
