"""Keeps an index and its model together: refuses another model, or changes over to it."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path

from tbps.inference.language.phrases import Phrases
from tbps.inference.protocol import Arrays, Embedder, ImageEncoder, ModelRecord
from tbps.search.indexing.adding import Changes
from tbps.search.pictures import file_problem, read_picture
from tbps.search.records import Match
from tbps.search.stores.store import SaveModel, Store
from tbps.utils.errors import UnreadableImage, UnreadableVideo, UserError
from tbps.utils.logs import progress

FILES_AT_ONCE, PICTURES_AT_ONCE = 2000, 64


def phrases_of(model: Embedder, record: ModelRecord) -> Phrases:
    """They are kept in the user's cache. `record` is the model's."""
    return Phrases.cached(model, (record.fingerprint, record.tokenizer, sorted(record.settings.items())))


def check_model(store: Store, given: ModelRecord) -> None:
    """Refuses any model but the one that the index was made with."""
    own = store.about().model
    fix = "To encode the index again with this one, run `tbps index` with --new_model."
    if given.fingerprint != own.fingerprint:
        name = f": {', '.join(own.origin.values())}, as it was then" if own.origin else ""
        raise UserError(
            f"{store} was made with a different model{name}. Name none to use the index's own, with its image size, "
            f"positions and mirror averaging. {fix}"
        )
    if own.tokenizer and given.tokenizer != own.tokenizer:
        raise UserError(
            f"{store} was made with a different model: the weights are the same, but the tokenizer is not. "
            f"Use the original tokenizer. {fix}"
        )


def saver(model: Callable[[], Embedder], record: ModelRecord) -> SaveModel | None:
    """What gives an index its own copy of a model. One commit on the hub cannot change, so it needs none."""
    is_on_hub = any(not Path(place).is_absolute() for place in record.origin.values())
    return None if is_on_hub else lambda folder: model().save(folder, record)


def change_model(store: Store, model: Embedder, record: ModelRecord, changes: Changes) -> None:
    """Encodes every sighting again from its file. Nobody is detected again, and the numbers stay."""
    parts = store.parts()
    for part in parts:
        if len(parts) > 1 and _is_out_of_reach(part):
            raise UserError(
                f"--new_model encodes the whole index again, but this machine cannot read the files of "
                f"{part.about().images}. Mount them there first."
            )

    def batches(part: Store) -> Iterator[tuple[Sequence[int], Arrays]]:
        about, files = part.about(), part.files()
        with progress(None, "Encoding again", total=part.count()) as bar:
            while names := [file.name for file in islice(files, FILES_AT_ONCE)]:
                matches = part.sightings_in(names)
                encode = _encoded_sightings if about.detection else _encoded_crops
                for numbers, features in encode(model, Path(about.images), matches, changes):
                    yield numbers, features
                    changes.encoded_again += len(numbers)
                    bar.update(len(numbers))

    of_all_parts = (batch for part in parts for batch in batches(part))
    store.replace_features(replace(store.about(), model=record), of_all_parts, saver(lambda: model, record))


def _is_out_of_reach(part: Store) -> bool:
    """Whether its files lie on another machine. They would all be dropped."""
    matches = part.sightings_in([file.name for file in islice(part.files(), FILES_AT_ONCE)])
    return bool(matches) and all(map(file_problem, matches))


def _encoded_crops(
    model: ImageEncoder, root: Path, matches: list[Match], changes: Changes
) -> Iterator[tuple[list[int], Arrays]]:
    with closing(model.embed_files(root, [os.fsdecode(match.file.name) for match in matches])) as batches:
        for batch in batches:
            changes.unreadable += batch.errors
            yield [matches[place].number for place in batch.numbers], batch.features


def _encoded_sightings(
    model: ImageEncoder, root: Path, matches: list[Match], changes: Changes
) -> Iterator[tuple[list[int], Arrays]]:
    for start in range(0, len(matches), PICTURES_AT_ONCE):
        crops = {}
        for match in matches[start : start + PICTURES_AT_ONCE]:
            try:
                crops[match.number] = read_picture(match)
            except (UnreadableImage, UnreadableVideo) as error:
                changes.unreadable += [] if str(error) in changes.unreadable else [str(error)]
        if crops:
            yield list(crops), model.embed_images(list(crops.values()))
