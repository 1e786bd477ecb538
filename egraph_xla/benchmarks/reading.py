"""Measurements from a file that `bench` wrote, and that a spreadsheet may have saved again."""

import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_type_hints

from egraph_xla.benchmarks.bench import Measurement
from egraph_xla.benchmarks.records import FORMAT, Record
from egraph_xla.errors import InputError
from egraph_xla.system.limits import MAX_TIMINGS_BYTES, read_file
from egraph_xla.system.text import decode

_TYPES = {name: own for name, own in get_type_hints(Measurement).items() if name != "report"}
_STATUSES = ("ok", "fallback", "wrong", "failed")
_NUMBER = re.compile(r"[-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")


def read_records(path: Path) -> list[Record]:
    try:
        text = decode(read_file(path, MAX_TIMINGS_BYTES))
        stored = list(_from_json(text) if text.lstrip().startswith("{") else _from_csv(text))
        if not stored:
            raise ValueError("it holds no measurement")
        return stored
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text (at byte {error.start}); save it as UTF-8") from None
    except (ValueError, RecursionError, csv.Error) as error:
        raise InputError(f"{path}: not the JSON or CSV output of `egraph-xla bench`: {error}") from None


def _from_json(text: str) -> list[Record]:
    stored = json.loads(text)
    if not isinstance(stored.get("measurements"), list):
        raise ValueError('it has no list of "measurements"')
    if stored.get("format", FORMAT) not in range(FORMAT + 1):
        raise ValueError(f"format {stored['format']!r} is not one that this version reads")
    return list(map(_checked, stored["measurements"]))


def _from_csv(text: str) -> Iterator[Record]:
    """The header is the first row that names the columns, which also tells the separator."""
    for separator in ",;\t":
        rows = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
        if header := next(filter({"name", "status"}.issubset, (list(map(_column, row)) for row in rows)), None):
            break
    else:
        raise ValueError('no row has the columns "name" and "status"')
    for row in rows:
        cells = [cell.strip(" ") for cell in row]
        if any(cells) and list(map(_column, cells)) != header:
            try:
                if any(cells[len(header) :]):
                    raise ValueError("it has more cells than the header")
                pairs = zip(header, cells, strict=False)
                yield _checked({name: _value(name, cell, separator) for name, cell in pairs if name})
            except ValueError as error:
                raise ValueError(f"line {rows.line_num}: {error}") from None


def _column(title: str) -> str:
    name = title.strip().lower().replace(" ", "_")
    return name if name in _TYPES else title.strip().removeprefix("'")


def _value(name: str, cell: str, separator: str) -> Any:
    if _TYPES.get(name, str) is str:
        return cell.removeprefix("'")
    if name == "versions":
        return json.loads(cell or "{}")
    if not cell:
        return None
    is_count = _TYPES[name] == int | None
    # Where a comma is the decimal mark, spreadsheets separate cells by semicolons.
    may_be_thousands = _THOUSANDS.fullmatch(cell) and (is_count or ("," in cell and separator != ";"))
    if may_be_thousands or not _NUMBER.fullmatch(cell):
        raise ValueError(f"{name} is {cell!r}; save it as a plain number, with no unit or mark for thousands")
    number = float(cell.replace(",", "."))
    return int(number) if is_count else number


def _checked(stored: Any) -> Record:
    """With the fields that it lacks. Those that a user has added stay."""
    if not isinstance(stored, dict) or not (stored.get("name") and stored.get("status")):
        raise ValueError("a measurement lacks its name or its status")
    record = Measurement("").to_dict() | stored
    for name, own in _TYPES.items():
        kinds = str if own is str else dict if name == "versions" else int | float | None
        is_needed = record["status"] == "ok" and name.startswith("speedup")
        if not isinstance(record[name], kinds) or (is_needed and not record[name]):
            raise ValueError(f"{name} of {record['name']} is {record[name]!r}")
    if record["status"] not in _STATUSES:
        raise ValueError(f"status of {record['name']} is {record['status']!r}, not one of {', '.join(_STATUSES)}")
    return record
