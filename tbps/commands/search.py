"""`tbps search`"""

import json
import logging
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from tbps.api.index import Index
from tbps.reports.pictures import write_contact_sheet
from tbps.search.searcher import check_query
from tbps.utils.logs import start_logging


def open_index(options: Namespace, flags: dict[str, Any]) -> Index:
    """The index that `search` or `serve` names, with its model."""
    start_logging(console=sys.stderr, level=logging.WARNING)  # standard output is for the matches
    model = flags.get("model_path") or flags.get("backbone")
    settings = {name: flags[name] for name in ("device", "gpus", "plugin") if name in flags}
    return Index(options.index, model, shortlist=options.shortlist, **settings)


def run(options: Namespace, flags: dict[str, Any]) -> None:
    check_query(options.text, options.top_k)
    matches = open_index(options, flags).search(options.text, options.top_k)
    if options.sheet:
        write_contact_sheet([(match.path, match.score) for match in matches], Path(options.sheet))
    if options.json:
        print(json.dumps([{"path": match.path, "score": match.score} for match in matches], indent=2))
        return
    for place, match in enumerate(matches, 1):
        # A name's control characters must not act on the terminal.
        print(f"{place:3}  {match.score:7.4f}  {match.path if match.path.isprintable() else ascii(match.path)}")
