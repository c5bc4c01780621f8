"""Taking a log's text out of the JSON or CSV that a log service exported it as."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Iterator

# JSON is read token by token, so its layout and depth do not matter and it is never held whole.
_TEXT = r'"(?:[^"\\]++|\\.)*+'
_BETWEEN = r"(?:[-+.,:{}\[\]\s\deE]++|true|false|null)*+"
_JSON = re.compile(rf'(?:{_BETWEEN}{_TEXT}")++{_BETWEEN}')
_STRING = re.compile(rf'({_TEXT}")(\s*:)?')
_WHOLE_VALUES = re.compile(rf'(?:(?:{_BETWEEN}{_TEXT}")+?[^",]*+,)*+')  # up to a comma
_QUOTED_NEWLINE = re.compile(r"(?:\\{1,4}r)?\\{1,4}n")  # perhaps quoted more than once
# A header that names a column of messages, or a row that starts with its time
_CSV = re.compile(
    r"(?=[^,;\t]{0,60}([,;\t]))(?:(?=[-\w@.,;\t \"()]{1,2000}$)"
    r"(?=.*(?:time|date|stream|host|pod)).*(?:message|msg|log|line|raw|payload|content|text)"
    r'|"?(?:\d{10,19}|\d{4}-[-+:.\dTZ ]{14,32})"?[,;](?!\d{3}))',
    re.IGNORECASE,
)
_MAX_TITLE_ROWS = 8


class Export:
    """The state of reading one file, which may be CSV."""

    def __init__(self) -> None:
        self.delimiter = ""
        self._columns = self._rows = 0
        self._in_quotes = False

    def lines(self, row: str) -> list[str]:
        """The lines of the log that a line of the file holds."""
        self._rows += 1
        if self._rows <= _MAX_TITLE_ROWS and not self.delimiter and (start := _CSV.match(row)):
            self.delimiter = start[1]
        if not self.delimiter:
            return [*_unquote(row)] if '"' in row or "\\n" in row else [row]
        row = '"' * self._in_quotes + row
        cells = next(csv.reader([row[: csv.field_size_limit()]], delimiter=self.delimiter))
        self._in_quotes = row.count('"') % 2 == 1
        self._columns = self._columns or len(cells)
        if len(cells) > self._columns:  # so this is a log with a table in it
            cells, self.delimiter = [row], ""
        return [line for cell in cells if " " in cell for line in _unquote(cell)]


def _unquote(line: str) -> Iterator[str]:
    start = 0 if _JSON.fullmatch(line) else line.find('{"')  # perhaps after a launcher's prefix
    if start < 0 or "Error" in line[:start] or not _JSON.fullmatch(line, start):
        yield from _QUOTED_NEWLINE.split(line)  # as in the repr of captured output
        return
    for string, is_key in _STRING.findall(line, start):
        if " " in string and not is_key:  # ids and times have no space, and messages do
            try:
                text = json.loads(string, strict=False)
            except ValueError:
                text = string[1:-1]
            for inner in text.splitlines():
                yield from _unquote(inner)


def cut_json(start: str) -> tuple[str, str]:
    """Cut the start of a long line of JSON in two that can be read alone. Else the first is ""."""
    end = match.end() if (match := _WHOLE_VALUES.match(start)) else 0
    newline = start.rfind("\\n", end)
    if newline > 0 and _JSON.fullmatch(done := start[:newline].rstrip("\\") + '"'):
        return done, '"' + start[newline + 2 :]  # within a string of many lines
    return start[:end], start[end:]
