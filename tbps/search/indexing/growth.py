"""Lets the scan of a recording go on when the file has grown."""

import json
import os
from dataclasses import replace
from pathlib import Path

from tbps.footage.tracks import Mark
from tbps.footage.video import has_frames
from tbps.search.records import KEPT, File
from tbps.search.stores.store import Store


def finished_progress(store: Store, file: File, progress: str) -> str:
    """The `progress` of a file's last stretch but one, with a note of which sightings had been stored by then.

    Those that come after it are provisional: their tracks were cut off by the file's end.
    """
    kept = max((match.number for match in store.sightings_in([file.name])), default=-1)
    return json.dumps(json.loads(progress) | {KEPT: kept})


def reopen(store: Store, root: Path, file: File) -> bool:
    """Makes the file unfinished again, if the longer one of its name is the same recording."""
    if not file.progress:
        return False
    progress, matches = json.loads(file.progress), store.sightings_in([file.name])
    kept = progress.pop(KEPT, None)
    provisional = {match.number for match in matches if kept is not None and match.number > kept}
    marks = [match.sighting.mark for match in matches if match.number not in provisional and match.sighting.mark]
    if not has_frames(root / os.fsdecode(file.name), [*marks[-1:], Mark(*progress["last"])]):
        return False
    store.reopen(replace(file, progress=json.dumps(progress), ending=None, problem=""), provisional)
    return True
