"""The commands that make, search, serve and erase an index. Each has its flags and its printing.

They import what they need only when they run, so that --help waits for none of it.
"""

import sys
from argparse import SUPPRESS, Namespace
from datetime import datetime
from getpass import getpass
from json import dumps
from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING, Any

import tbps
from tbps.cli.models import DETECT, DETECTION_THRESHOLD, DETECTOR, FPS, SCORING_HELP, plugin_flags
from tbps.cli.parser import argument, command, repeatable, setting_flags, switch
from tbps.settings import scopes
from tbps.utils import UserError, check_writable, limits, printable, read_text, require, write_bytes

if TYPE_CHECKING:
    from tbps.search.indexing.adding import Changes
    from tbps.search.query import Answer, Exemplar
    from tbps.search.saving import Ranked

INDEX = argument("index", "INDEX")
SHORTLIST = argument(
    "--shortlist",
    "N",
    "images that get a second stage (default: 20 for a cross-encoder, 2000 for NAFS's local score)",
    type=int,
    default=SUPPRESS,
)
INDEX_MODEL = setting_flags(
    ("model_path", "backbone", "tokenizer", "look_alikes", "check_outfits", "device", "gpus"),
    {
        "model_path": "an export of the index's model, to use in its place",
        "backbone": "the index's untuned backbone, if it has moved",
        "gpus": SCORING_HELP["gpus"],
    },
)


@command(
    "encode person crops, or the people in pictures and videos, for searching",
    argument("folder", "FOLDER", "a folder, or one file"),
    argument("--out", "INDEX", "a folder or a postgresql:// URL; made or updated (default: FOLDER.index, here)"),
    switch("--drop_missing", "go on even if most indexed images are gone"),
    DETECT,
    switch("--watch", "keep running, and take new and growing files as they come"),
    switch("--new_model", "encode the whole index again with another model"),
    repeatable(
        "--time_zone", "[CAMERA=]ZONE", "the zone of the clocks, or of one camera's: Europe/Berlin, --time_zone=-05:00"
    ),
    repeatable("--clock_offset", "[CAMERA=]SECONDS", "seconds to add to the cameras' times, or to one camera's"),
    setting_flags(scopes.SCORING, SCORING_HELP | {"backbone": "a model to use untuned, in place of SigLIP 2"}),
    plugin_flags,
    DETECTOR,
    DETECTION_THRESHOLD,
    FPS,
)
def index(folder: str, out: str, watch: bool, time_zone: list[str], clock_offset: list[str], **settings: Any) -> None:
    from tbps.footage.clocks import Clocks
    from tbps.search.indexing import Indexer
    from tbps.search.indexing.models import text_half
    from tbps.search.stores import open_store, shown_place

    names = ("drop_missing", "new_model", "detect", "detector", "detection_threshold", "fps")
    options = {name: settings.pop(name) for name in names}
    scopes.check_keywords("index", settings)
    if watch and options["drop_missing"]:
        raise UserError("With --watch, --drop_missing would empty the index when a drive fails. Run it once without.")
    out = out or f"{Path(folder).resolve().name}.index"
    indexer = Indexer(Path(folder), out, **options, clocks=Clocks.parse(time_zone, clock_offset), settings=settings)
    place = shown_place(out)
    if watch:
        indexer.watch(
            lambda changes: print(f"{datetime.now():%Y-%m-%d %H:%M:%S} {place}: {_done(changes)}", flush=True)
        )
    changes = indexer.prepare().run()
    for message in changes.messages():
        print(message, file=sys.stderr)
    if changes.encoded_again:
        print(f"{place}: {changes.encoded_again:,} images encoded again with the new model")
    print(f"{place}: {_done(changes)}")
    if changes.people is None and (changes.encoded or changes.encoded_again):
        text_half(open_store(out), {})  # now, so that the first search need not wait for it
    if not changes.unchanged:
        typed = "URL" if "://" in place and place != out else quote(place)  # `place` lacks the user and the options
        print(f'Next: tbps search {typed} "a red coat", or tbps serve {typed}', file=sys.stderr)


def _done(changes: "Changes") -> str:
    done = "images encoded" if changes.people is None else f"files scanned with {changes.people:,} people or tracks"
    held_back = f", {len(changes.held_back):,} held back" if changes.held_back else ""
    return (
        f"{changes.encoded:,} {done}, {changes.unchanged:,} unchanged, {changes.dropped:,} dropped, "
        f"{len(changes.unreadable):,} unreadable{held_back}"
    )


@command(
    "find the people who match a sentence or an example",
    INDEX,
    SHORTLIST,
    INDEX_MODEL,
    argument("text", help="a sentence that describes the person", nargs="?"),
    argument("--queries", "FILE", "search for each line of this file"),
    argument("--top_k", "K", "how many to list", type=int, default=10),
    repeatable("--like", "PHOTO_OR_NUMBER", "an example"),
    repeatable("--unlike", "NUMBER", "a wrong match"),
    argument("--within", "SUBPATH", "only this subfolder, such as a camera's, or this file"),
    argument("--after", "TIME", 'only from this time on, such as "2026-03-01 14:00"'),
    argument("--before", "TIME", "only before this time"),
    switch("--every_sighting", "list each encoded sighting of a track"),
    switch("--json", "print the matches as a JSON list"),
    argument("--csv", "FILE", "save the matches as a table"),
    argument("--sheet", "FILE.png", "save the matches as a contact sheet"),
    argument("--order", help="of the list", choices=("score", "time"), default="score"),
    log="warnings",
)
def search(text: str | None, queries: str | None, like: list[str], unlike: list[str], **options: Any) -> None:
    from tbps.search import contact_sheets, saving
    from tbps.search.query import Query, check_query
    from tbps.search.records import Filter

    args = Namespace(**options)
    # All is checked before the model is loaded.
    if (queries and text is not None) or (not queries and text is None and not like):
        raise UserError(
            "Give either a sentence to search for, or a file of them with --queries, or a photo with --like."
        )
    if queries and args.sheet:
        raise UserError("--sheet shows the matches of one sentence. Drop it, or drop --queries.")
    texts = _read_queries(Path(queries)) if queries else [text or ""]
    check_query(texts[0], args.top_k, likes=len(like), unlikes=len(unlike))
    filters = {"within": args.within, "after": args.after, "before": args.before}
    query = Query("", [*map(_example, like)], [*map(_example, unlike)], Filter.parse(**filters), args.every_sighting)
    if args.csv:
        check_writable(args.csv, "--csv")
    if args.sheet:
        check_writable(args.sheet, "--sheet", (".png", ".jpg", ".jpeg", ".webp"))

    opened = tbps.Index(args.index, lazily=True, **{name: options[name] for name in options if name in scopes.MODEL})
    answers = [opened.answer(query._replace(text=text), args.top_k) for text in texts]
    titles = [saving.describe_query(text, like, unlike, **filters) for text in texts]
    rankings = [saving.ranked(title, answer, args.order) for title, answer in zip(titles, answers, strict=True)]

    found = [one for ranking in rankings for one in ranking]
    if args.csv:
        write_bytes(args.csv, saving.matches_csv(found))
    if args.sheet and found:
        write_bytes(args.sheet, contact_sheets.contact_sheet(found, Path(args.sheet).suffix))
    elif args.sheet:
        print(f"warning: There are no matches, so {args.sheet} was not written.", file=sys.stderr)

    for text, answer, ranking in zip(texts, answers, rankings, strict=True):
        _print_notes(text if queries else "", answer, as_json=args.json)
        if not args.json:
            lines = _lines(ranking, with_camera=args.order == "time")
            print(f"{printable(text)}\n{lines}\n" if queries else lines, end="", flush=True)
    if args.json:
        listed = list(map(_as_json, texts, answers, rankings))
        print(dumps(listed if queries else listed[0]["matches"], indent=2))


def _read_queries(file: Path) -> list[str]:
    """Reads a sentence from each line that is not blank."""
    from tbps.search.query import check_query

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


def _example(typed: str) -> "Exemplar":
    """Reads a match's number, or opens a photo."""
    from tbps.datasets.images import load_image

    number = typed.removeprefix("#")
    return int(number) if number.isdecimal() else load_image(Path(typed))


def _print_notes(query: str, answer: "Answer", *, as_json: bool) -> None:
    """Prints a search's warnings, how its query was understood, and who does not fit. All of it stays out of a pipe."""
    from tbps.search.pictures import file_problem

    problems = {match.path: problem for match in answer.matches if (problem := file_problem(match))}
    changed = [f"{printable(path)} {problem}. Run `tbps index` again." for path, problem in problems.items()]
    for warning in answer.warnings + changed:
        print(f"warning: {printable(warning)}", file=sys.stderr)
    no_fit = answer.nobody_fits()
    notes = [no_fit, answer.understood and f"Understood as: {answer.understood}"]
    if no_fit and not sys.stdout.isatty() and not as_json:  # a terminal shows this below each match
        notes += [f"Rank {rank} {match.verdict()}" for rank, match in enumerate(answer.matches, 1)]
    for note in filter(None, notes):
        print(printable(f"{query}: {note}" if query else note), file=sys.stderr)


def _as_json(text: str, answer: "Answer", found: "list[Ranked]") -> dict[str, object]:
    understood = {"understood": answer.understood} if answer.understood else {}
    names = ("path", "score", "number", "fits", "misfits")
    matches = [{name: getattr(one, name) for name in names} | understood | one.details() for _, _, one, _ in found]
    return {"query": text, "matches": matches}


def _lines(found: "list[Ranked]", *, with_camera: bool) -> str:
    """Lists the matches. The path is last, since it may hold spaces. In a pipe, a crop has just three columns."""
    lines = []
    for _, rank, match, _ in found:
        columns = [f"{rank:3}", f"{match.score:7.4f}"]
        if match.box or sys.stdout.isatty():
            columns.append(f"#{match.number:<5}")
        if match.box or with_camera:
            columns += [match.when(), printable(match.camera) if with_camera else "", match.where()]
        lines.append("  ".join(filter(None, [*columns, printable(match.path)])) + "\n")
        if sys.stdout.isatty():
            lines += [f"{'':14}{printable(note)}\n" for note in (match.verdict(), match.likely_same()) if note]
    return "".join(lines)


@command(
    "cut a match out of its video, with its box drawn",
    INDEX,
    argument("number", "NUMBER", "the match's number"),
    argument("--out", "FILE.mp4", "a new file", required=True),
    plugins=False,
    log="warnings",
)
def clip(index: str, number: str, out: str) -> None:
    from tbps.search.clips import write_clip
    from tbps.search.stores import open_store

    if not (digits := number.removeprefix("#")).isdecimal():
        raise UserError(f"{number!r} is not a match's number. Give one that `tbps search` printed, such as 412.")
    store = open_store(index)  # and no model
    match = store.match(int(digits))
    write_clip(store, match, Path(out))
    print(f"Wrote {out}, with the person who was seen {match.when()}.")


@command(
    "search from a web page",
    INDEX,
    SHORTLIST,
    INDEX_MODEL,
    argument("--host", help="one that other machines can reach needs --users", default="127.0.0.1"),
    argument("--port", help="0 takes any free one", type=int, default=8000),
    argument("--users", "FILE", "ask for a login, by this file of `tbps users`"),
    argument("--audit_log", "FILE", "who asked for what (default: audit.jsonl beside --users)"),
    log="warnings",
)
def serve(**options: Any) -> None:
    tbps.serve(**options)


@command(
    "say who may log in to the page",
    argument("file", "FILE", "made if it is not there"),
    argument("action", help="add asks for a password, and also changes one", choices=("add", "remove")),
    argument("name", "NAME"),
    plugins=False,
    log="warnings",
)
def users(file: str, action: str, name: str) -> None:
    require("`tbps users`", "argon2")

    from tbps.search.server.accounts import Accounts

    accounts = Accounts(Path(file))
    if action == "add":
        accounts.add(name, _ask_for_password)
    else:
        accounts.remove(name)
    print(f"{file} lets in: {', '.join(accounts.hashes()) or 'nobody'}")


def _ask_for_password() -> str:
    if not sys.stdin.isatty():
        return sys.stdin.readline().rstrip("\r\n")
    if (password := getpass("Password: ")) != getpass("The same again: "):
        raise UserError("The two passwords differ. Nothing was changed.")
    return password


@command(
    "erase tracks, files or folders from an index for good, with their copies",
    INDEX,
    argument("targets", "NUMBER_OR_PATH", "a match's number, a file or a folder", nargs="*"),
    argument("--before", "TIME", "erase everyone who was seen before a time, or longer ago than 30d or 48h"),
    switch("--yes", "go on even if --before erases most of the index"),
    log="warnings",
)
def forget(index: str, targets: list[str], before: str | None, yes: bool, **_: object) -> None:
    from tbps.search.stores import shown_place

    erased = tbps.forget(index, *targets, before=before, yes=yes)
    place = shown_place(index)
    if erased.files:
        names = ", ".join(map(repr, erased.files[:10])) + (" and more" if len(erased.files) > 10 else "")
        print(
            f"{place}: erased {erased.items:,} items, from {names}.\n"
            "Later updates will leave them out. The pictures and videos themselves have not been touched.\n"
            "Any other tracks or pictures of the same people stay. Search again to find them."
        )
    elif targets:
        print(f"{place}: all of that had been erased already, and nothing of it is left.")
    else:
        print(f"{place}: nobody in it was seen before then. Later updates will leave out anyone who was.")
