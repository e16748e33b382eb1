"""Keeps an index and its model together: loads the model when it is needed, refuses another, or changes over to it."""

import os
from contextlib import closing, suppress
from dataclasses import asdict, replace
from functools import cache, partial
from itertools import islice
from pathlib import Path

from tbps.inference.api import load_model, load_recorded
from tbps.inference.encoder import BaseEncoder, ModelRecord
from tbps.inference.language.description import PROMPTS, Prompts
from tbps.inference.onnx import OnnxEncoder
from tbps.models.export_format import DESCRIPTION, LARGE_BYTES, WEIGHTS, ExportInfo
from tbps.search.indexing.adding import Changes
from tbps.search.pictures import file_problem, read_picture
from tbps.search.records import Match
from tbps.search.stores.store import FeatureBatches, SaveModel, Store, write_folder
from tbps.settings import Flags, overlay, validate
from tbps.settings.scopes import DEFAULT_BACKBONE, DEFAULT_IMAGE_SIZE
from tbps.utils import PathLike, UnreadableImage, UnreadableVideo, UserError, chunks, log, progress, split_revision
from tbps.utils.cache import cache_entry, model_code_digest, remembered

LEAVE_FEATURES_ALONE = ("device", "gpus", "batch_size", "micro_batch_size", "num_workers", "plugin")
FILES_AT_ONCE = 2000
PICTURES_AT_ONCE = 64


class IndexModel:
    """The model of an update. Where the index says which it is, it is loaded only once a file needs it.

    `anew`, it need not be the one that the index was made with.
    """

    def __init__(self, given: BaseEncoder | None, store: Store | None, settings: Flags, *, anew: bool) -> None:
        self.loaded = given
        self._store = store
        self._settings = settings
        if not given and store and not anew and _is_recorded(store, settings):
            self.record = store.info().model
        else:
            self.loaded = given or _load(store, settings, anew=anew)
            self.record = given.record() if given else _record_of(self.loaded)

    def get(self) -> BaseEncoder:
        """Gives the model, which this may have to load."""
        if not self.loaded:
            assert self._store
            unnamed = self._settings | {"model_path": "", "backbone": ""}
            model = load_recorded(self.record, self._store.own_model(), unnamed)
            check_model(self._store, _record_of(model))
            self.loaded = model
        return self.loaded

    def replaced_by_own(self, store: Store) -> "IndexModel":
        """Gives whichever model the index has now, on the same device."""
        kept = {name: value for name, value in self._settings.items() if name in LEAVE_FEATURES_ALONE}
        return IndexModel(None, store, kept, anew=False)

    def saver(self) -> SaveModel | None:
        """Gives the function that saves the index's copy. One commit on the hub cannot change, so it needs none."""
        return None if is_on_hub(self.record) else lambda folder: self.get().save(folder, self.record)


def is_on_hub(record: ModelRecord) -> bool:
    """Tells whether the model is a commit on the hub."""
    return any(not Path(place).is_absolute() for place in record.origin.values())


def _load(store: Store | None, settings: Flags, *, anew: bool) -> BaseEncoder:
    """Loads the model that the flags name, or else the index's. `anew`, that is whatever lies where it came from."""
    backbone = settings.get("backbone")
    if store and backbone and not anew:  # it keeps its size and positions
        return load_recorded(store.info().model, backbone, settings)
    if store and not backbone and not settings.get("model_path"):
        return load_recorded(store.info().model, None if anew else store.own_model(), settings, anew=anew)
    default = {"backbone": DEFAULT_BACKBONE, "image_size": settings.get("image_size") or DEFAULT_IMAGE_SIZE}
    return load_model(**settings | ({} if backbone or settings.get("model_path") else default))


def _record_of(model: BaseEncoder) -> ModelRecord:
    """Gives the record of a model that has just been opened. A backbone on the hub is hashed only once."""
    settings = getattr(model, "settings", None)  # an ONNX export has none
    if not settings or settings.tokenizer or Path(model.origin.get("backbone", ".")).exists():
        return model.record()
    return ModelRecord(**remembered("backbones", (model.origin, settings.stored()), lambda: asdict(model.record())))


def _is_recorded(store: Store, settings: Flags) -> bool:
    """Says whether the flags just repeat what the index was made with, and it can open that model by itself."""
    record = store.info().model
    copy = store.own_model()
    if not record.tokenizer or not (copy or is_on_hub(record)):  # an earlier release made it
        return False
    others = settings.keys() - {"model_path", "backbone", *LEAVE_FEATURES_ALONE}
    given = {name: value for name, value in settings.items() if name in others and value is not None}
    stated = validate(overlay({}, given)).model_dump(mode="json", include=others)
    if any(value != record.settings.get(name) for name, value in stated.items()):
        return False
    if not (named := str(settings.get("model_path") or settings.get("backbone") or "")):
        return True
    origin = next(iter(record.origin.values()), "")
    if is_on_hub(record):
        return named in (origin, split_revision(origin)[0])
    path = Path(origin)  # a run's best checkpoint lies two levels below its folder
    if not copy or not path.exists() or Path(named).resolve() not in (path, path.parent.parent):
        return False
    return all(file.stat().st_ctime_ns < copy.stat().st_mtime_ns for file in [path, *path.glob("*")])


def checked_model(store: Store, model: BaseEncoder | PathLike | None, settings: Flags) -> BaseEncoder:
    """Opens the model that is named, or else the index's, and refuses it unless it gives the index's features."""
    model = model or settings.get("model_path") or settings.get("backbone") or None
    record, copy = store.info().model, store.own_model()
    changed = settings.keys() & {"image_size", "flip_test", "image_positions", "pixel_statistics", "tokenizer"}
    is_its_own = model is None and not changed and (copy or (record.tokenizer and is_on_hub(record)))
    if model is None or isinstance(model, str | os.PathLike):
        model = load_recorded(record, model or copy, settings)
    elif settings:
        log.warning("The model is already loaded, so `%s` has no effect. Give it to load_model", next(iter(settings)))
    # The check reads all the weights. The index's own model needs it only if a plug-in's code may have changed.
    if not is_its_own or (hasattr(model, "settings") and model.settings.method_digest):
        check_model(store, model.record())
    return model


def text_half(store: Store, flags: Flags) -> BaseEncoder | None:
    """Opens an ONNX export of a large model's text half, if it can have one. The first call puts it into the cache."""
    record, copy = store.info().model, store.own_model()
    is_backbone = is_on_hub(record) and "backbone" in record.origin  # an export on the hub may have to do without torch
    is_large = any(file.stat().st_size > LARGE_BYTES for file in copy.glob(WEIGHTS)) if copy else is_backbone
    if not is_large or len(record.shapes) > 1 or flags.keys() - {"look_alikes", "check_outfits", "device"}:
        return None
    key = (copy and (copy / DESCRIPTION).read_bytes(), record.fingerprint, record.settings, model_code_digest())
    with cache_entry("sentences", key, [copy] if copy else []) as folder, suppress(UserError, OSError):
        if not folder.exists() and folder.parent.name == "sentences":  # and not in a stand-in for the cache
            from tbps.inference.export_onnx import write_text_half

            whole = checked_model(store, None, {"device": "cpu", "precision": "fp32"})
            if record.is_same_as(store.info().model):  # or --new_model has just replaced it
                write_folder(folder, partial(write_text_half, whole, record))
        model = OnnxEncoder(folder, ExportInfo.read(folder), flags, record.origin)
        model.whole_model = cache(lambda: checked_model(store, None, flags))
        return model
    return None


def prompts_of(model: BaseEncoder, record: ModelRecord) -> Prompts:
    """Gives the features of the search's fixed prompts, from the user's cache if it has them for this record."""
    key = (record.fingerprint, record.tokenizer, sorted(record.settings.items()), PROMPTS)
    return Prompts(model, remembered("phrases", key, lambda: model.embed_texts(PROMPTS)["embedding"].tolist()))


def check_model(store: Store, given: ModelRecord) -> None:
    """Refuses any model but the one that the index was made with."""
    own = store.info().model
    fix = "To encode the index again with this one, run `tbps index` with --new_model."
    if given.fingerprint != own.fingerprint:
        name = f": {', '.join(own.origin.values())}, as it was then" if own.origin else ""
        raise UserError(
            f"{store} was made with a different model{name}. Name none to use the index's own, with its image size, "
            f"positions and mirror averaging, and give any plug-in as it was. {fix}"
        )
    if own.tokenizer and given.tokenizer != own.tokenizer:
        raise UserError(
            f"{store} was made with a different model: the weights are the same, but the tokenizer is not. "
            f"Use the original tokenizer. {fix}"
        )


def change_model(store: Store, model: IndexModel, changes: Changes) -> None:
    """Encodes every sighting again from its file. Nobody is detected again, and the numbers stay."""
    parts = store.parts()
    for part in parts if len(parts) > 1 else ():
        some = part.sightings_in([file.name for file in islice(part.files(), FILES_AT_ONCE)])
        if some and all(map(file_problem, some)):  # they lie on another machine, and would all be dropped
            raise UserError(
                f"--new_model encodes the whole index again, but this machine cannot read the files of "
                f"{part.info().images}. Mount them there first."
            )
    info = replace(store.info(), model=model.record)
    store.replace_features(info, _encode_parts(store, model.get(), changes), model.saver())


def _encode_parts(store: Store, model: BaseEncoder, changes: Changes) -> FeatureBatches:
    for part in store.parts():  # the whole index is locked by now, so no more can be added
        encode = _encode_sightings if part.info().detection else _encode_crops
        files = part.files()
        with progress(None, "Encoding again", total=part.count()) as bar:
            while names := [file.name for file in islice(files, FILES_AT_ONCE)]:
                for numbers, features in encode(model, part.sightings_in(names), changes.unreadable):
                    yield numbers, features
                    changes.encoded_again += len(numbers)
                    bar.update(len(numbers))


def _encode_crops(model: BaseEncoder, matches: list[Match], errors: list[str]) -> FeatureBatches:
    with closing(model.embed_files(Path(), [match.path for match in matches])) as batches:
        for batch in batches:
            errors += batch.errors
            yield [matches[place].number for place in batch.numbers], batch.features


def _encode_sightings(model: BaseEncoder, matches: list[Match], errors: list[str]) -> FeatureBatches:
    for part in chunks(matches, PICTURES_AT_ONCE):
        crops = {}
        for match in part:
            try:
                crops[match.number] = read_picture(match)
            except (UnreadableImage, UnreadableVideo) as error:
                if str(error) not in errors:
                    errors.append(str(error))
        if crops:
            yield list(crops), model.embed_images(list(crops.values()))
