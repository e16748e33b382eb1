"""Audits a data set, as `tbps check` does."""

from collections.abc import Sequence

from tbps.datasets.annotations import read_annotations
from tbps.datasets.findings import Audit, examine
from tbps.datasets.records import Fault
from tbps.errors import UserError
from tbps.settings import Settings
from tbps.utils.logs import progress


def audit(settings: Settings) -> Audit:
    """Every fault and warning of the data set that `settings` name. Nothing is changed."""
    found = Audit()
    try:
        annotations = read_annotations(settings.image_dir, settings.anno_dir, found.faults, columns=settings.columns)
    except UserError as error:
        found.faults.append(Fault("bad_file", str(error)))
        return found
    examine(annotations, found)
    try:
        found.cut_captions = _cut_captions(settings, annotations.table.captions)
    except UserError as error:
        found.warnings.append(Fault("no_tokenizer", f"Cut captions were not counted. {error}"))
    return found


def _cut_captions(settings: Settings, captions: Sequence[str]) -> dict[str, str | float]:
    from tbps.models.hub import PretrainedParts  # imports PyTorch

    if not captions:
        return {}
    parts = PretrainedParts(settings, captions=captions)
    tokenizer, length = parts.tokenizer(), parts.text_length()
    cut = sum(len(tokenizer.encode(caption)) > tokenizer.room(length) for caption in progress(captions, "Tokenising"))
    return {"tokenizer": parts.name, "max_length": length, "captions": cut, "percent": 100 * cut / len(captions)}
