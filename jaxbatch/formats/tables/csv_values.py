"""Gives a CSV column its type, from the way that all of its cells are spelled."""

import contextlib
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool

from jaxbatch.errors import DataError

NULLS = ["", "na", "n/a", "#n/a", "nan", "-nan", "null", "none", "<na>", "nat", "?", "-", "\\n"]
_SPACES = " \t\u00a0\u202f"
_LOOKS_NUMERIC = (
    r"^[(+\-\x{2212}$€£¥ ]*[.,]?"
    r"\d[\d.,'\x{2019} \x{a0}\x{202f}]*([eE][+-]?\d+)?[)%$€£¥ \x{a0}\-]*$"
)
_DATE = r"^\d{1,4}[./-]\d{1,2}[./-]\d{1,4}"
_DAYS = ["%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y"]
_TOTAL = re.compile(r"(grand |sub)?(total[es]?|totaal|sum|summ[ae]|somme|gesamt):?", re.IGNORECASE)
# A number with a decimal comma may have zeros after it, but never before its first digit.
_COMMA_LIST = r"^((0|[1-9]\d*)(, ?(0|[1-9]\d*))*|0\d+(, ?\d+)*)$"
_SPACE_LIST = r"^-?\d+( +-?\d+)*$"
_PLAIN_WHOLE = r"^-?(0|[1-9]\d*)([.,]0+)?$", r"^\d\d$"  # the second as for months or hours
_SAMPLE = 1000


class Spelling(NamedTuple):
    """What is known of how a column's numbers are written.

    Attributes:
        separator: What stands between the file's cells.
        decimal: The file's decimal mark, if it is known.
        is_number: Whether the user has said that the column holds numbers.
    """

    separator: str
    decimal: str | None
    is_number: bool = False


def has_text(cells: Any) -> Bool[np.ndarray, " rows"]:
    """Marks the cells that are not blank."""
    return np.asarray(pc.not_equal(pc.utf8_trim_whitespace(cells), ""))


def ends_in_totals(columns: Sequence[Any], spelling: Spelling) -> bool:
    """Whether the last row says "Total" or the like, and has the sum of a column."""
    last = [column[-1].as_py().strip() for column in columns] if len(columns[0]) > 2 else []
    for column in columns if any(map(_TOTAL.fullmatch, last)) else ():
        with contextlib.suppress(DataError):
            numbers = typed(column, "", spelling, str)
            if pa.types.is_integer(numbers.type) or pa.types.is_floating(numbers.type):
                values = numbers.fill_null(0).to_numpy()
                if values[-1] and np.isclose(values[:-1].sum(), values[-1], rtol=1e-3):
                    return True
    return False


def decimal_mark(columns: Sequence[Any], separator: str) -> str | None:
    """Returns the mark that a file's fractions have, or `None` if its first rows do not show it."""
    cells = pa.concat_arrays([pc.utf8_trim(column[:_SAMPLE], _SPACES) for column in columns])
    point, comma = (_matches(cells, _pattern(mark)) for mark in ".,")
    unlike_lists = ~_matches(cells, _COMMA_LIST) | (separator == ";")
    has_point = (point & ~comma & _matches(cells, r"\.")).any()
    has_comma = (comma & ~point & _matches(cells, ",") & unlike_lists).any()
    if has_point != has_comma:
        return "." if has_point else ","
    has_commas = _matches(cells, r"^-?[\d.]+(,\d+)+$").any()
    return "." if separator == "," and not has_point and not has_commas else None


def typed(cells: Any, name: str, spelling: Spelling, row_name: Callable[[int], str]) -> Any:
    """Returns a column as numbers, booleans or times if all of its cells are, and else as text."""
    with contextlib.suppress(pa.ArrowInvalid):  # most columns are this plain
        return _plain_numbers(cells, spelling.decimal)
    trimmed = pc.utf8_trim(cells, _SPACES)
    lower = pc.utf8_lower(trimmed)
    values = pc.if_else(pc.is_in(lower, pa.array(NULLS, lower.type)), None, trimmed)
    if not has_text(trimmed).any():
        return pa.nulls(len(cells))
    if values.null_count < len(values):
        if _all_match(values, "(?i)^(true|false)$"):
            return pc.equal(pc.utf8_lower(values), "true")
        if _all_match(values, _DATE) and (times := _times(values)) is not None:
            return times
        _check_not_dates(values, name, row_name)
        if not _is_list_column(values, name, spelling, row_name) and (
            (numbers := _numbers(values, name, spelling, row_name)) is not None
        ):
            return numbers
    elif _all_match(lower, "^(|na|nan|null|n/a)$"):
        return pa.nulls(len(cells))
    return trimmed


def as_categories(cells: Any, spelling: Spelling) -> Any:
    """Returns whole numbers if all cells are, or `None` if two spellings could be two codes."""
    try:
        column = typed(cells, "", spelling, str)
        if pa.types.is_floating(column.type):
            column = column.cast(pa.int64())
    except (DataError, pa.ArrowInvalid):  # as for "3+" among numbers, or a fraction
        return None
    if pa.types.is_integer(column.type) and not spelling.is_number:
        spelled = as_typed(cells, column)
        return column if any(_all_match(spelled, own) for own in _PLAIN_WHOLE) else None
    is_wanted = spelling.is_number and (
        column.type == pa.bool_() or pa.types.is_integer(column.type)
    )
    return column if is_wanted or column.type == pa.null() else None


def trimmed_or_null(cells: Any) -> Any:
    """Returns the cells' text, with a null for each blank one."""
    return pc.if_else(has_text(cells), pc.utf8_trim(cells, _SPACES), None)


def are_codes(digits: Any) -> bool:
    """Whether whole numbers have leading zeros that matter, unlike those of months or hours."""
    is_padded = pc.any(pc.match_substring_regex(digits, r"^0\d")).as_py()
    return bool(is_padded) and _all_match(digits, r"^\d+$") and not _all_match(digits, r"^\d\d$")


def are_lists(cells: Any) -> bool:
    """Whether each cell that is not empty has whole numbers, with commas or spaces between."""
    return any(_all_match(cells, f"^$|{pattern}") for pattern in (_COMMA_LIST, _SPACE_LIST))


def as_typed(cells: Any, numbers: Any) -> Any:
    """Returns the text of the cells that gave these numbers, with the same nulls."""
    return pc.if_else(numbers.is_valid(), pc.utf8_trim(cells, _SPACES), None)


def _plain_numbers(cells: Any, decimal: str | None) -> Any:
    """Raises unless Arrow's own reading of the cells is sure to be right."""
    cells[:_SAMPLE].cast(pa.float64())
    if _all_match(cells, r"^-?\d+$"):
        return cells.cast(pa.int64())
    numbers = cells.cast(pa.float64())
    if decimal != "." or pc.any(pc.is_nan(numbers)).as_py() or _all_match(cells, r"^[+-]?\d+$"):
        raise pa.ArrowInvalid
    return numbers


def _is_list_column(
    values: Any, name: str, spelling: Spelling, row_name: Callable[[int], str]
) -> bool:
    """Tells lists of whole numbers, such as "4,15" or "7 592", from numbers with marks in them."""
    if spelling.is_number or not are_lists(values) or _all_match(values, r"^-?\d+$"):
        return False
    with_point, with_comma = (_all_match(values, _pattern(mark)) for mark in ".,")
    if _all_match(values, _SPACE_LIST):  # Spaces set off thousands where decimals follow a comma.
        return not (with_comma and spelling.decimal == ",")
    if not (with_point or with_comma):
        return True
    if spelling.decimal == "," or (spelling.decimal and with_point):
        return False
    has_comma = _matches(values, ",")
    if with_comma and (with_point or spelling.separator == ";"):
        return False
    if with_comma and spelling.separator == "," and has_comma.sum() < pc.count(values).as_py():
        return True
    row, mark = int(has_comma.argmax()), "," if with_comma else "."
    raise DataError(
        f"Column {name!r} holds {values[row].as_py()!r} in {row_name(row)}, which may be one "
        f'number or several. Pass decimal="{mark}" for one, or dtypes={{{name!r}: str}} for text.'
    )


def _numbers(values: Any, name: str, spelling: Spelling, row_name: Callable[[int], str]) -> Any:
    """Returns the numbers, or `None` if the column is text."""
    looks = _matches(values, _LOOKS_NUMERIC)
    present = np.asarray(values.is_valid())
    if 2 * looks.sum() <= present.sum() and not _all_match(values, _pattern(".")):
        return None
    spelled = pc.replace_substring(values, "\N{MINUS SIGN}", "-")
    spelled = pc.replace_substring_regex(spelled, r"^\+", "")
    fits = {mark: _matches(spelled, _pattern(mark)) | ~present for mark in spelling.decimal or ".,"}
    marks = [mark for mark, fit in fits.items() if fit.all()]
    keep_text = f"If the column is text, pass dtypes={{{name!r}: str}}."
    if not marks:
        fit = max(fits.values(), key=np.sum)
        words = values.filter(~looks & present)
        if len(words) > 0.1 * present.sum() and len(words.unique()) > 2:
            return None  # codes, of which some happen to be digits
        if not (fit & present).any() and _all_match(values, r"^[\d(+].*[\d)][.\- ]\d+[.\- ]\d+$"):
            return None  # dates, versions, addresses or telephone numbers
        row = int(fit.argmin())
        keep_text += " If that row belongs to the header, pass skip_lines." * (row < 2)
        keep_text += ' For decimal commas, pass decimal=",".' * ("," not in fits)
        raise DataError(
            f"Column {name!r} holds numbers, but {values[row].as_py()!r:.80} in {row_name(row)}. "
            f"Write it as a plain number with {' or '.join(map(repr, fits))} as its decimal mark, "
            f"or leave the cell empty. {keep_text}"
        )
    marked = _matches(spelled, "[.,]")
    if len(marks) > 1 and marked.any():
        row = int(marked.argmax())
        raise DataError(
            f"Column {name!r} holds {values[row].as_py()!r} in {row_name(row)}, where the mark may "
            f'be for decimals or for thousands. Pass decimal="." or decimal=",". {keep_text}'
        )
    digits = pc.replace_substring_regex(spelled, _grouping(marks[0]), "")
    if not _all_match(digits, r"^-?\d+$"):
        return pc.replace_substring(digits, ",", ".").cast(pa.float64())
    for kind in (pa.int64(), pa.uint64()):
        with contextlib.suppress(pa.ArrowInvalid):
            return digits.cast(kind)
    return None  # ids that no integer holds, and that a float would round


def _check_not_dates(values: Any, name: str, row_name: Callable[[int], str]) -> None:
    """Raises if the column would be dates but for a few cells, such as a footer's."""
    if _matches(values[:_SAMPLE], _DATE).mean() > 0.5:
        fits = _matches(values, _DATE) | np.asarray(values.is_null())
        if not fits.all() and _times(values.filter(fits)) is not None:
            row = int(fits.argmin())
            raise DataError(
                f"Column {name!r} holds dates, but {values[row].as_py()!r:.80} in {row_name(row)}. "
                f"Correct or remove that row. If the column is text, pass dtypes={{{name!r}: str}}."
            )


def _times(values: Any) -> Any:
    """Returns dates or times if just one spelling fits them all, and else `None`."""
    kinds = [pa.timestamp(unit, zone) for zone in (None, "UTC") for unit in ("s", "us", "ns")]
    for kind in (pa.date32(), *kinds):
        with contextlib.suppress(pa.ArrowInvalid):
            return values.cast(kind)
    found = []
    for day in _DAYS:
        parts = re.escape(day).replace("%Y", r"(?P<Y>\d{4})")
        parts = parts.replace("%m", r"(?P<m>\d\d?)").replace("%d", r"(?P<d>\d\d?)")
        pattern = rf"^{parts}(?P<time>| \d\d?:\d\d(?::\d\d)?)$"
        if not _all_match(values, pattern):
            continue
        iso = pc.extract_regex(values, pattern)
        year, month, date, time = (
            pc.struct_field(iso, n).cast(pa.string()) for n in ["Y", "m", "d", "time"]
        )
        text = pc.binary_join_element_wise(
            year, pc.utf8_lpad(month, 2, "0"), pc.utf8_lpad(date, 2, "0"), "-"
        )
        time = pc.replace_substring_regex(time, r"^ (\d):", r" 0\1:")
        text = pc.binary_join_element_wise(text, time, "")
        with contextlib.suppress(pa.ArrowInvalid):
            found.append(text.cast(pa.date32() if _all_match(time, "^$") else pa.timestamp("s")))
    return found[0] if found and all(other.equals(found[0]) for other in found) else None


def _grouping(decimal: str) -> str:
    """Matches a character that may set off thousands."""
    return rf"[{'.' if decimal == ',' else ','}'\x{{2019}} \x{{a0}}\x{{202f}}]"


def _pattern(decimal: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}({_grouping(decimal)}\d{{3}})+)"
    return rf"(?i)^-?(({whole}(\{decimal}\d*)?|\{decimal}\d+)(e[+-]?\d+)?|inf|infinity)$"


def _matches(cells: Any, pattern: str) -> Bool[np.ndarray, " cells"]:
    """Marks the cells that hold a pattern, of which a null is none."""
    return np.asarray(pc.match_substring_regex(cells, pattern).fill_null(False))


def _all_match(cells: Any, pattern: str) -> bool:
    """Nulls do not count. A look at the first cells is enough to rule most columns out."""
    return all(
        pc.all(pc.match_substring_regex(some, pattern), min_count=0).as_py()
        for some in (cells[:_SAMPLE], cells)
    )
