"""Has dateutil read a column of dates that are text, in one spelling and alike on every machine."""

import contextlib
import datetime
import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from dateutil import parser
from jaxtyping import Shaped

Dates = Shaped[np.ndarray, " n"]  # of datetime64

_CLOCK = re.compile(
    r"(?<![\d:+-])(\d\d?:\d\d)(?::(\d\d(?:[.,]\d+)?))?(?:\s?([ap])\.?m\b\.?)?", re.I
)
_YEAR_LAST = re.compile(r"(?<![\d/.-])(\d\d?)([/.-])\d\d?\2(\d{4}|\d\d)(?!\d)")
_FIRST_NUMBER = {".": ("day",), "/": ("day", "month"), "-": ("day", "month", "year")}
_YEAR = r"(1[6-9]|2[01])\d\d"
_DAY_SHAPES = re.compile(
    r"(?<![\d/.:-])(\d{4}([/.:_-])\d\d?\2\d\d?(?![/.:]?\d)"
    rf"|\d\d?([/.-])\d\d?\3(\d{{4}}|\d\d)(?![/.-]?\d)|{_YEAR}[01]\d[0-3]\d[T :_]\d\d)"
)
_OTHER_SHAPES = re.compile(
    rf"{_YEAR}[/-]\d\d?|\d\d?[/-]{_YEAR}|[01]\d\.{_YEAR}"  # a month
    rf"|{_YEAR}[ -]?[QWM]\d\d?(-\d)?|Q\d[ -]{_YEAR}|{_YEAR}[年년].*[月日월일].*"
    rf"|\d\d?\.?[ -][^\W\d]{{3,10}}\.?[ -]{_YEAR}([, ]+[\d:]+)?"  # a month's name in any language
)
_LONGEST = 64
# Two-digit years are given the fifth century, whose leap years are those of the twenty-first.
_SHORT_YEARS, _NO_YEAR = 400, 4
_CENTURY = np.timedelta64(36_525, "D")
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_TICK = datetime.timedelta(microseconds=1)


class _Words(parser.parserinfo):  # type: ignore[misc]
    def convertyear(self, year: int, century_specified: bool = False) -> int:
        """dateutil would choose the century by today's date."""
        return year + _SHORT_YEARS * (year < 100 and not century_specified)


_WORDS = _Words()
_DATE_WORDS = {
    word.lower()
    for words in (
        _Words.JUMP,
        _Words.UTCZONE,
        *_Words.MONTHS,
        *_Words.WEEKDAYS,
        *_Words.HMS,
        *_Words.AMPM,
    )
    for word in words
}


class _Day(NamedTuple):
    """A date in microseconds since 1970, and the name of its zone if that has no known offset."""

    ticks: int
    has_century: bool
    zone: str | None


def looks_like_date(text: str) -> bool:
    """Whether a text has the shape of a date, even if it cannot be read.

    >>> [looks_like_date(text) for text in ("Jan 1 2000", "2020Q1", "May 5 was wet", "1.2.3")]
    [True, True, False, False]
    """
    if len(text := text.strip()) > _LONGEST or not re.search(r"\d", text):
        return False
    words = re.findall(r"[^\W\d_]+", text)
    has_month = any(map(_WORDS.month, words)) and len(re.findall(r"\d", text)) > 1
    if _OTHER_SHAPES.fullmatch(text):
        return True
    if not (has_month or _DAY_SHAPES.search(text)):
        return False
    if words and ":" in text and re.fullmatch("[A-Z]{3,5}", words[-1]):
        words.pop()  # a time zone
    return all(word.lower() in _DATE_WORDS for word in words)


def holds_dates(values: np.ndarray) -> bool:
    """Says whether values are dates. Most decide, so that an empty or odd one is blamed."""
    if values.ndim != 1 or values.dtype.kind not in "OUT":
        return values.ndim == 1 and values.dtype.kind == "M" and len(values) > 0
    marks = [
        looks_like_date(value) if isinstance(value, str) else hasattr(value, "timetuple")
        for value in values
        if not isinstance(value, float | None) and not (isinstance(value, str) and not value)
    ]
    return 2 * sum(marks) >= len(marks) > 0


def parse_dates(texts: Sequence[str]) -> Dates:
    """Returns the dates, for their order alone: two-digit years are not given their true century.

    Raises:
        ValueError: With a clause that says why the texts have no one order.
    """
    places = {text: place for place, text in enumerate(dict.fromkeys(texts))}
    rows = np.fromiter(map(places.__getitem__, texts), np.int64, len(texts))
    with contextlib.suppress(ValueError, TypeError):  # the usual spelling, read much faster
        if all("-" in text for text in places):
            ticks = [_ticks(datetime.datetime.fromisoformat(text)) for text in places]
            return np.array(ticks, "M8[us]")[rows]
    dates, *others = _readings(list(places))
    order = np.argsort(dates, kind="stable")
    if any((np.diff(other[order]) < np.timedelta64(0, "s")).any() for other in others):
        raise ValueError(
            "their order depends on whether the year, the day or the month comes first"
        )
    return dates[rows]


def _readings(texts: list[str]) -> list[Dates]:
    """Returns the dates for each meaning of their first number that suits them all."""
    days, clocks = zip(*map(_day_and_clock, texts), strict=True)
    shape = _YEAR_LAST.search(days[0])
    readings, misfits = [], []
    usual = _FIRST_NUMBER[shape[2]] if shape else ("month",)
    for first in dict.fromkeys([*usual, "year"]) if shape and len(shape[3]) == 2 else usual:
        found = {day: _parse_day(day, first) for day in dict.fromkeys(days)}
        fitting = [day for day in found.values() if day is not None]
        if len(fitting) < len(found):
            misfits.append(next(at for at, day in enumerate(days) if found[day] is None))
            continue
        if len({(day.has_century, day.zone) for day in fitting}) > 1:
            raise ValueError("they differ in the digits of their years or the names of their zones")
        ticks = dict(zip(found, (day.ticks for day in fitting), strict=True))
        dates = (np.array([ticks[day] for day in days]) + clocks).astype("M8[us]")
        dates = dates if fitting[0].has_century else _in_one_run(dates)
        # 19/11/25 may begin with its year, but that counts only if the rows are in order that way.
        steps = np.diff(dates).astype(np.int64)
        if first in usual or (steps >= 0).all() or (steps <= 0).all():
            readings.append(dates)
    if not readings:
        raise ValueError(f"{texts[max(misfits)]!r:.80} cannot be read as a date like the others")
    return readings


def _day_and_clock(text: str) -> tuple[str, int]:
    """Moves a text to midnight, so that dateutil, which is slow, reads each day only once."""
    if not isinstance(text, str):
        raise ValueError(f"{text!r:.80} is not text")
    if not (found := _CLOCK.search(text)) or (ticks := _parse_clock(found[1], found[3])) is None:
        return text, 0
    seconds = float((found[2] or "0").replace(",", "."))
    return f"{text[: found.start()]}00:00{text[found.end() :]}", ticks + round(seconds * 1e6)


@functools.lru_cache(2**12)
def _parse_clock(minute: str, half: str | None) -> int | None:
    with contextlib.suppress(ValueError):
        return _ticks(parser.parse(f"{minute} {half}m" if half else minute, default=_EPOCH))
    return None


@functools.lru_cache(2**15)  # Files of many series have the same days.
def _parse_day(text: str, first: str) -> _Day | None:
    """Returns `None` unless the text has a year, and its first number can mean `first`."""
    if not looks_like_date(text):  # dateutil would make a date of any number
        return None
    shape, zones = _YEAR_LAST.search(text), []

    def offset_of(zone: str | None, offset: int | None) -> int:
        """dateutil would look a name such as "EST" up on this machine."""
        zones.append(zone if offset is None else None)
        return offset or 0

    try:
        date = parser.parse(
            text,
            _WORDS,
            default=datetime.datetime(_NO_YEAR, 1, 1),
            dayfirst=first == "day",
            yearfirst=first == "year",
            tzinfos=offset_of,
        )
        ticks = _ticks(date)
    except (ValueError, ArithmeticError):
        return None
    # Where the order that it was given does not fit, dateutil takes another without a word.
    if date.year == _NO_YEAR or (shape and getattr(date, first) % 100 != int(shape[1])):
        return None
    return _Day(ticks, date.year // 100 != _SHORT_YEARS // 100, zones[0] if zones else None)


def _ticks(date: datetime.datetime) -> int:
    return ((date if date.tzinfo else date.replace(tzinfo=datetime.UTC)) - _EPOCH) // _TICK


def _in_one_run(dates: Dates) -> Dates:
    """Gives two-digit years their order: they begin after the long gap among the hundred."""
    years = np.unique(dates.astype("M8[Y]"))
    gaps = np.diff(years, prepend=years[-1] - np.timedelta64(100, "Y")).astype(np.int64)
    if np.count_nonzero(2 * gaps >= gaps.max()) > 1:
        raise ValueError("their order depends on each year's century")
    return np.where(dates >= years[gaps.argmax()], dates - _CENTURY, dates)
