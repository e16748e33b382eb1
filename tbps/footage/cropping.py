"""`tbps.crop`: writes the people in footage as a data set whose captions are still to be written."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from tbps.datasets.images import as_jpeg, load_image
from tbps.datasets.layout import CROP_TABLE
from tbps.footage.detection import Detection, Detector
from tbps.footage.detectors import load_detection
from tbps.footage.files import FoundFile, check_has_files, check_source, describe_kinds, find_files
from tbps.footage.scanning import Segment, scan_pictures, scan_video
from tbps.footage.tracking import Tracker
from tbps.footage.tracks import Track
from tbps.footage.video import Video, damage_message, is_video
from tbps.settings.scopes import CROPS_EACH, MACHINE, check_keywords
from tbps.utils import (
    PathLike,
    UnreadableImage,
    UnreadableVideo,
    UserError,
    csv_bytes,
    exclusive,
    limits,
    makedir,
    progress,
    write_bytes,
)
from tbps.utils.jobs import Job, read_journal

CROP_NAME = re.compile(r"\d{3,}/\d{6,}_\d+\.jpg")
HEADER = ("image", "caption", "id", "source", "source_frame", "source_time", "source_box")

CropRow = tuple[str, str, int, str, int | None, float | None, str]  # the columns of `HEADER`


class CropStep(TypedDict):
    """The record of one picture, or of one segment of a video."""

    file: tuple[str, int, int]  # see `_key`
    progress: str | None  # see `Segment`
    rows: list[CropRow]
    problem: str


@dataclass
class Cropped:
    """What `crop` wrote."""

    table: Path
    people: int  # a track counts once
    crops: int
    messages: list[str]  # about files that were damaged or passed over


def crop(
    footage: PathLike,
    out: PathLike,
    *,
    per_track: int = CROPS_EACH,
    detector: Detector | PathLike | None = None,
    detection_threshold: float | None = None,
    fps: float | None = None,
    **settings: Any,
) -> Cropped:
    """Writes the people in a folder of pictures and videos as a data set, as `tbps crop` does."""
    if not 1 <= per_track <= limits.CROPS_A_TRACK:
        raise UserError(f"--per_track is {per_track}. Give a number from 1 to {limits.CROPS_A_TRACK:,}.")
    check_keywords("crop", settings, MACHINE)
    footage = Path(footage)
    out = Path(out)
    check_source(footage)
    job = _crop_job(out)
    check_has_files(footage, videos=True)
    detection = load_detection(detector, detection_threshold, fps, settings)
    with exclusive(out):
        job.check_out_folder(out / CROP_TABLE)  # another process may have finished it meanwhile
        job.begin({**detection.record(), "per_track": per_track, "source": str(footage.resolve())})
        messages = _crop_files(job, footage.absolute(), detection, per_track)
        rows = [row for step in job.records() for row in step["rows"]]
        if rows:
            write_bytes(out / CROP_TABLE, csv_bytes([HEADER, *rows]))
        job.delete()
    if not rows:
        raise UserError(" ".join([f"Nobody was found in {footage.absolute()}, so nothing was written.", *messages[:3]]))
    return Cropped(out / CROP_TABLE, len({identity for _, _, identity, *_ in rows}), len(rows), messages)


def _crop_job(out: Path) -> Job[CropStep]:
    """Opens the job that writes `out`. It refuses a finished one, whose captions may have been written since."""
    job = Job[CropStep](out, out / ".unfinished")
    if (single_file := out / ".unfinished.jsonl").is_file():  # earlier releases kept the options in the journal
        options, *steps = read_journal(single_file)
        job.begin(options)
        job.replace_records(steps)
        single_file.unlink()
    job.check_out_folder(out / CROP_TABLE)
    return job


def _crop_files(job: Job[CropStep], source: Path, detection: Detection, per_track: int) -> list[str]:
    """Crops what the job still lacks. It gives the messages about files that were damaged or passed over."""
    root = source if source.is_dir() else source.parent
    passed_over = Counter[str]()
    messages: list[str] = []
    own = job.out.resolve()  # it may lie within the source
    found = find_files(source, root, True, passed_over, messages)
    files = sorted(file for file in found if not (root.resolve() / os.fsdecode(file.name)).is_relative_to(own))

    steps = _valid_steps(job, files)
    messages += [step["problem"] for step in steps]
    reached = {tuple(step["file"]): step["progress"] for step in steps}
    people = max((identity for step in steps for _, _, identity, *_ in step["rows"]), default=0)
    for file in progress(files, "Cropping"):
        key = _key(file)
        if key in reached and reached[key] is None:
            continue
        for segment, problem in _scan(root / key[0], detection, reached.get(key), per_track):
            rows: list[CropRow] = []
            for track in segment.tracks:
                people += 1
                rows += _save_crops(job.out, file, people, track)
            job.add({"file": key, "progress": segment.progress, "rows": rows, "problem": problem})
            messages.append(problem)
    return list(filter(None, [*messages, describe_kinds(passed_over)]))


def _key(file: FoundFile) -> tuple[str, int, int]:
    """What a file is recognised by after an interruption."""
    return os.fsdecode(file.name), file.size, file.modified


def _valid_steps(job: Job[CropStep], files: list[FoundFile]) -> list[CropStep]:
    """Reads what an interrupted run had done, and deletes its crops from files that have changed since."""
    present = set(map(_key, files))
    steps = []
    for step in job.records():
        if tuple(step["file"]) in present:
            steps.append(step)
        else:
            for name, *_ in step["rows"]:
                (job.out / "imgs" / name).unlink(missing_ok=True)
    job.replace_records(steps)
    return steps


def _scan(path: Path, detection: Detection, resumed: str | None, per_track: int) -> Iterator[tuple[Segment, str]]:
    """Gives a file's segments. The last one comes with a message if the file is damaged."""
    try:
        if is_video(path.name):
            with Video(path) as video:
                for segment in scan_video(video, detection, Tracker(detection, per_track), resumed):
                    damage = "" if segment.progress else video.damage()
                    yield segment, damage and damage_message(path, damage)
        else:
            (sightings,) = scan_pictures([load_image(path)], detection.detector)
            yield Segment([Track((one,)) for one in sightings], None), ""
    except (UnreadableImage, UnreadableVideo) as error:
        yield Segment([], None), str(error)


def _save_crops(out: Path, file: FoundFile, identity: int, track: Track) -> Iterator[CropRow]:
    """Writes one person's crops, and gives their rows. A folder holds a thousand people."""
    for number, one in enumerate(track.sightings, 1):
        assert one.crop and one.box
        name = f"{identity // 1000:03}/{identity:06}_{number}.jpg"
        makedir((out / "imgs" / name).parent)
        (out / "imgs" / name).write_bytes(as_jpeg(one.crop, quality=95))
        frame, time = one.frame_ref[:2] if one.frame_ref else (None, None)
        yield name, "", identity, file.name.decode(errors="replace"), frame, time, " ".join(map(str, one.box))
