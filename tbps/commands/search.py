"""`tbps search`"""

import json
import logging
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from tbps import limits
from tbps.api.index import Index
from tbps.errors import UserError
from tbps.reports.pictures import write_contact_sheet
from tbps.search.searcher import Match, check_query
from tbps.utils.directory import read_text
from tbps.utils.logs import start_logging


def open_index(options: Namespace, flags: dict[str, Any], **more: Any) -> Index:
    """The index that `search` or `serve` names, with its model."""
    start_logging(console=sys.stderr, level=logging.WARNING)  # standard output is for the matches
    model = flags.get("model_path") or flags.get("backbone")
    settings = {name: flags[name] for name in ("device", "gpus", "plugin", "tokenizer") if name in flags}
    return Index(options.index, model, shortlist=options.shortlist, **settings, **more)


def run(options: Namespace, flags: dict[str, Any]) -> None:
    file = getattr(options, "queries", None)
    if bool(file) == (options.text is not None):
        raise UserError("Give either a sentence to search for, or a file of them with --queries.")
    if file and options.sheet:
        raise UserError("--sheet shows the matches of one sentence. Drop it, or drop --queries.")
    queries = _read_queries(Path(file)) if file else [options.text]
    check_query(queries[0], options.top_k)
    index = open_index(options, flags, lazily=True)
    answers = ((query, index.search(query, options.top_k)) for query in queries)
    if not file:
        matches = next(answers)[1]
        if options.sheet:
            write_contact_sheet([(match.path, match.score) for match in matches], Path(options.sheet))
        print(
            json.dumps(_plain(matches), indent=2) if options.json else _lines(matches), end="\n" if options.json else ""
        )
    elif options.json:
        print(json.dumps([{"query": query, "matches": _plain(matches)} for query, matches in answers], indent=2))
    else:
        for query, matches in answers:
            print(f"{_printable(query)}\n{_lines(matches)}")


def _read_queries(file: Path) -> list[str]:
    """One sentence a line. Blank lines are left out."""
    if not file.is_file() or file.stat().st_size > limits.QUERY_FILE_BYTES:
        raise UserError(f"--queries {file} is not a file of at most {limits.QUERY_FILE_BYTES >> 20} MiB. Check it.")
    queries = {number: line.strip() for number, line in enumerate(read_text(file).split("\n"), 1) if line.strip()}
    if not queries:
        raise UserError(f"--queries {file} is empty. Write one sentence on each line.")
    for number, query in queries.items():
        try:
            check_query(query, 1)
        except UserError as error:
            raise UserError(f"{file}, line {number}: {error}") from None
    return list(queries.values())


def _plain(matches: list[Match]) -> list[dict[str, Any]]:
    return [{"path": match.path, "score": match.score} for match in matches]


def _lines(matches: list[Match]) -> str:
    return "".join(
        f"{place:3}  {match.score:7.4f}  {_printable(match.path)}\n" for place, match in enumerate(matches, 1)
    )


def _printable(text: str) -> str:
    """Control characters must not act on the terminal."""
    return text if text.isprintable() else ascii(text)
