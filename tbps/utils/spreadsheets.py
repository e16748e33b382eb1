"""CSV that a spreadsheet shows as it was written."""

import csv
import io
import re
from collections.abc import Iterable


def as_text(cell: str) -> str:
    """A leading apostrophe keeps a spreadsheet from reading the cell as a formula."""
    return f"'{cell}" if re.match(r"\s*[=+\-@]|[\t\r]", cell) else cell


def csv_bytes(rows: Iterable[Iterable[object]]) -> bytes:
    """A CSV file. Strings stay text, and numbers stay numbers."""
    text = io.StringIO()
    csv.writer(text).writerows([as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    # Excel needs a byte-order mark to take it for UTF-8. Other programs are better off without one.
    return text.getvalue().encode("ascii" if text.getvalue().isascii() else "utf-8-sig", errors="replace")
