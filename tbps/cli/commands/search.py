"""`tbps search`"""

import json
import logging
import sys
from argparse import Namespace
from itertools import chain
from pathlib import Path

from tbps.datasets.images import load_image
from tbps.search.api import Index
from tbps.search.filters import Filter
from tbps.search.output import Ranked, contact_sheet, describe_query, matches_csv, ranked, sheet_format
from tbps.search.pictures import file_problem
from tbps.search.query import check_query
from tbps.search.records import nobody_fits
from tbps.search.searcher import Answer, Example, Query
from tbps.settings import Flags
from tbps.utils import limits
from tbps.utils.directory import Plain, check_writable, read_text, write_bytes
from tbps.utils.errors import UserError
from tbps.utils.logs import start_logging


def open_index(options: Namespace, flags: Flags, *, lazily: bool = False) -> Index:
    """The index that `search` or `serve` names, with its model."""
    start_logging(console=sys.stderr, level=logging.WARNING)  # standard output is for the matches
    return Index(options.index, lazily=lazily, **{name: value for name, value in flags.items() if value is not None})


def run(options: Namespace, flags: Flags) -> None:
    asked: Flags = vars(options)
    file, like, unlike = asked["queries"], asked["like"] or [], asked["unlike"] or []
    if (file and options.text is not None) or (not file and options.text is None and not like):
        raise UserError(
            "Give either a sentence to search for, or a file of them with --queries, or a photo with --like."
        )
    if file and options.sheet:
        raise UserError("--sheet shows the matches of one sentence. Drop it, or drop --queries.")
    texts = _read_queries(Path(file)) if file else [options.text or ""]
    check_query(texts[0], options.top_k, likes=len(like), unlikes=len(unlike))
    filters = {name: asked[name] for name in ("within", "after", "before")}
    query = Query("", _examples(like), _examples(unlike), Filter.parse(**filters), asked["every_sighting"])
    kind = sheet_format(Path(options.sheet)) if options.sheet else ""
    for name in ("csv", "sheet"):
        if asked[name]:
            check_writable(asked[name], f"--{name}")

    index = open_index(options, flags, lazily=True)
    answers = [_answer(index, query._replace(text=text), options.top_k) for text in texts]
    titles = [describe_query(text, like, unlike, **filters) for text in texts]
    listed = [ranked(title, answer, options.order) for title, answer in zip(titles, answers, strict=True)]
    found = list(chain(*listed))
    if asked["csv"]:
        write_bytes(asked["csv"], matches_csv(found))
    if options.sheet and answers[0].matches:
        write_bytes(options.sheet, contact_sheet(found, kind))
    elif options.sheet:
        print(f"warning: There are no matches, so {options.sheet} was not written.", file=sys.stderr)
    for text, answer, own in zip(texts, answers, listed, strict=True):
        _print_notes(text if file else "", answer, options.json)
        if not options.json:
            lines = _lines(own, with_camera=options.order == "time")
            print(f"{_printable(text)}\n{lines}\n" if file else lines, end="", flush=True)
    if options.json:
        plain = [{"query": text, "matches": _plain(own)} for text, own in zip(texts, listed, strict=True)]
        print(json.dumps(plain if file else plain[0]["matches"], indent=2))


def _examples(given: list[str]) -> list[Example]:
    return [int(one.removeprefix("#")) if one.removeprefix("#").isdecimal() else load_image(Path(one)) for one in given]


def _answer(index: Index, query: Query, top_k: int) -> Answer:
    answer = index.answer(query, top_k)
    problems = {match.path: problem for match in answer.matches if (problem := file_problem(match))}
    changed = [f"{_printable(path)} {problem}. Run `tbps index` again." for path, problem in problems.items()]
    for warning in answer.warnings + changed:
        print(f"warning: {_printable(warning)}", file=sys.stderr)
    return answer


def _print_notes(query: str, answer: Answer, as_json: bool) -> None:
    """They come before the matches, and stay out of a pipe."""
    notes = [nobody_fits(answer.matches), answer.understood and f"Understood as: {answer.understood}"]
    if notes[0] and not sys.stdout.isatty() and not as_json:  # a terminal shows this below each match
        notes += [f"Rank {rank} {one.misfit()}" for rank, one in enumerate(answer.matches, 1)]
    for note in filter(None, notes):
        print(_printable(f"{query}: {note}" if query else note), file=sys.stderr)


def _read_queries(file: Path) -> list[str]:
    """One sentence a line. Blank lines are left out."""
    if not file.is_file() or file.stat().st_size > limits.QUERY_FILE_BYTES:
        raise UserError(f"--queries {file} is not a file of at most {limits.QUERY_FILE_BYTES >> 20} MiB. Check it.")
    lines = enumerate(read_text(file).split("\n"), 1)
    queries = {number: " ".join(line.split()) for number, line in lines if line.strip()}
    if not queries:
        raise UserError(f"--queries {file} is empty. Write one sentence on each line.")
    for number, query in queries.items():
        try:
            check_query(query, 1)
        except UserError as error:
            raise UserError(f"{file}, line {number}: {error}") from None
    return list(queries.values())


def _plain(found: list[Ranked]) -> list[Plain]:
    return [
        {"path": one.path, "score": one.score, "number": one.number, "fits": one.fits, "misfits": one.misfits}
        | ({"understood": understood} if understood else {})
        | one.details()
        for _, _, one, understood in found
    ]


def _lines(found: list[Ranked], *, with_camera: bool) -> str:
    """The path comes last, since it may hold spaces. Scripts rely on the three columns of a crop in a pipe."""
    lines = []
    for _, rank, match, _ in found:
        columns = [f"{rank:3}", f"{match.score:7.4f}"]
        if match.box or sys.stdout.isatty():
            columns.append(f"#{match.number:<5}")
        if match.box or with_camera:
            columns += [match.when(), _printable(match.camera) if with_camera else "", match.where()]
        lines.append("  ".join(filter(None, [*columns, _printable(match.path)])) + "\n")
        if sys.stdout.isatty():
            lines += [f"{'':14}{_printable(note)}\n" for note in (match.misfit(), match.likely_same()) if note]
    return "".join(lines)


def _printable(text: str) -> str:
    """Control characters must not act on the terminal."""
    return text if text.isprintable() else ascii(text)
