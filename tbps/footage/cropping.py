"""`tbps.crop`: writes the people in footage as a data set whose captions are still to be written."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Unpack

from tbps.datasets.images import as_jpeg, load_image
from tbps.datasets.layout import CROP_TABLE as TABLE
from tbps.footage.detection import Detection, Detector
from tbps.footage.detectors.loading import load_detection
from tbps.footage.files import FoundFile, check_has_files, check_source, describe_kinds, find_files
from tbps.footage.scanning import scan_pictures, scan_video
from tbps.footage.tracking import WalkTracker
from tbps.footage.tracks import Sighting
from tbps.footage.video import Video, damage_message, is_video
from tbps.settings.footage_defaults import CROPS_EACH
from tbps.settings.keywords import MachineKeywords
from tbps.settings.scopes import MACHINE, check_keywords
from tbps.utils import limits
from tbps.utils.aliases import Plain
from tbps.utils.directory import PathLike, exclusive, makedir, write_bytes
from tbps.utils.errors import UnreadableImage, UnreadableVideo, UserError
from tbps.utils.logs import progress
from tbps.utils.spreadsheets import csv_bytes

JOURNAL = ".unfinished.jsonl"  # the options, and then a line for each picture and each stretch of a video
CROP_NAME = re.compile(r"\d{3,}/\d{6,}_\d+\.jpg")
HEADER = ("image", "caption", "id", "source", "source_frame", "source_time", "source_box")

Found = tuple[list[list[Sighting]], str | None, str]  # the people, the progress of an unfinished video, and a problem


@dataclass
class Cropped:
    """What `crop` wrote."""

    table: Path
    people: int = 0  # a track counts once
    crops: int = 0
    messages: list[str] = field(default_factory=list)  # about files that were damaged or passed over


def check_crop_folder(out: Path) -> None:
    """Refuses a folder that holds anything but an interrupted run, since its captions may have been written."""
    is_unfinished = (out / JOURNAL).is_file() and not (out / TABLE).exists()
    if out.is_file() or (not is_unfinished and any(path.is_file() for path in out.rglob("[!.]*"))):
        raise UserError(f"--out {out} already holds something. Choose a new or empty folder.")


def write_crops(source: Path, out: Path, detection: Detection, per_track: int) -> Cropped:
    """Writes `imgs/` and the table. After an interruption, the same call goes on."""
    source, result = source.absolute(), Cropped(out / TABLE)
    root, passed_over = source if source.is_dir() else source.parent, Counter[str]()
    own = out.resolve()  # it may lie within the source
    found = find_files(source, root, True, passed_over, result.messages)
    files = sorted(file for file in found if not (root.resolve() / os.fsdecode(file.name)).is_relative_to(own))
    makedir(out)
    with exclusive(out):
        check_crop_folder(out)
        lines = _open_journal(
            out, detection.record() | {"per_track": per_track, "source": str(source.resolve())}, files
        )
        latest = {tuple(line["file"]): line["progress"] for line in lines}
        identity = max((row[2] for line in lines for row in line["rows"]), default=0)
        for file in progress(files, "Cropping"):
            if (key := _key(file)) in latest and latest[key] is None:
                continue
            for people, reached, problem in _scan(root / key[0], detection, latest.get(key), per_track):
                rows = [row for number, one in enumerate(people, identity + 1) for row in _save(out, file, number, one)]
                lines.append({"file": key, "progress": reached, "rows": rows, "problem": problem})
                identity += len(people)
                with (out / JOURNAL).open("a") as journal:
                    print(json.dumps(lines[-1]), file=journal)
        rows = [row for line in lines for row in line["rows"]]
        result.crops, result.people = len(rows), len({row[2] for row in rows})
        result.messages += filter(None, [*(line["problem"] for line in lines), describe_kinds(passed_over)])
        if rows:
            write_bytes(result.table, csv_bytes([HEADER, *rows]))
        (out / JOURNAL).unlink()
    if not rows:
        raise UserError(" ".join([f"Nobody was found in {source}, so nothing was written.", *result.messages[:3]]))
    return result


def _key(file: FoundFile) -> tuple[str, int, int]:
    return os.fsdecode(file.name), file.size, file.modified


def _open_journal(out: Path, options: Plain, files: list[FoundFile]) -> list[Plain]:
    """What an interrupted run had done. Its crops from files that have changed since then are deleted."""
    lines, kept, present = [], [], set(map(_key, files))
    with suppress(FileNotFoundError, json.JSONDecodeError):  # a kill may have cut the last line short
        for text in (out / JOURNAL).read_text().splitlines():
            lines.append(json.loads(text))
    if lines and (changed := [name for name in options if options[name] != lines[0][name]]):
        raise UserError(f"{out} was begun with the {changed[0]} {lines[0][changed[0]]}. Repeat that, or change --out.")
    for line in lines[1:]:
        if tuple(line["file"]) in present:
            kept.append(line)
        else:
            for name, *_ in line["rows"]:
                (out / "imgs" / name).unlink(missing_ok=True)
    write_bytes(out / JOURNAL, "".join(json.dumps(line) + "\n" for line in [options, *kept]).encode())
    return kept


def _scan(path: Path, detection: Detection, resumed: str | None, per_track: int) -> Iterator[Found]:
    try:
        if not is_video(path.name):
            yield [[one] for one in scan_pictures([load_image(path)], detection.detector)[0]], None, ""
            return
        with Video(path) as video:
            for tracks, reached in scan_video(video, detection, WalkTracker(detection, per_track), resumed):
                damage = "" if reached else video.damage()
                yield [list(track.sightings) for track in tracks], reached, damage and damage_message(path, damage)
    except (UnreadableImage, UnreadableVideo) as error:
        yield [], None, str(error)


def _save(out: Path, file: FoundFile, identity: int, sightings: list[Sighting]) -> Iterator[list[object]]:
    """Writes one person's crops, and gives their rows. A folder holds a thousand people."""
    for number, one in enumerate(sightings, 1):
        assert one.crop and one.box
        name = f"{identity // 1000:03}/{identity:06}_{number}.jpg"
        makedir((out / "imgs" / name).parent)
        (out / "imgs" / name).write_bytes(as_jpeg(one.crop, quality=95))
        frame, time = one.mark[:2] if one.mark else (None, None)
        yield [name, "", identity, file.name.decode(errors="replace"), frame, time, " ".join(map(str, one.box))]


def crop(
    footage: PathLike,
    out: PathLike,
    *,
    per_track: int = CROPS_EACH,
    detector: Detector | PathLike | None = None,
    detection_threshold: float | None = None,
    fps: float | None = None,
    **settings: Unpack[MachineKeywords],
) -> Cropped:
    """Writes the people in a folder of pictures and videos as a data set, as `tbps crop` does."""
    if not 1 <= per_track <= limits.CROPS_A_TRACK:
        raise UserError(f"--per_track is {per_track}. Give a number from 1 to {limits.CROPS_A_TRACK:,}.")
    check_keywords("crop", settings, MACHINE)
    check_source(Path(footage))
    check_crop_folder(Path(out))
    check_has_files(Path(footage), videos=True)
    detection = load_detection(detector, detection_threshold, fps, settings)
    return write_crops(Path(footage), Path(out), detection, per_track)
