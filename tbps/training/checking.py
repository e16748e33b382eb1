"""`tbps.check`"""

from collections.abc import Sequence

from tbps.datasets.annotations import read_annotations
from tbps.datasets.findings import Audit, examine
from tbps.datasets.paths import check_paths
from tbps.datasets.records import Fault
from tbps.settings import resolve
from tbps.utils.directory import PathLike
from tbps.utils.errors import UserError


def check(
    image_dir: PathLike = "",
    anno_dir: PathLike | None = None,
    *,
    columns: str | dict[str, str] | None = None,
    recipe: PathLike | None = None,
    backbone: PathLike | None = None,
    language_model: PathLike | None = None,
    max_length: int | None = None,
    plugin: PathLike | Sequence[PathLike] | None = None,
) -> Audit:
    """Every fault and warning of a data set, as `tbps check` gives them. Nothing is changed.

    `recipe`, `backbone` or `language_model` chooses the tokenizer with which cut captions are counted.
    """
    flags = {"image_dir": image_dir, "anno_dir": anno_dir, "columns": columns, "recipe": recipe, "plugin": plugin}
    flags |= {"backbone": backbone, "language_model": language_model}
    given = {name: value for name, value in flags.items() if value}
    settings = resolve(given if max_length is None else given | {"max_length": max_length})
    check_paths(settings.image_dir, settings.anno_dir)
    found = Audit()
    try:
        annotations = read_annotations(settings.image_dir, settings.anno_dir, found.faults, columns=settings.columns)
    except UserError as error:
        found.faults.append(Fault("bad_file", str(error)))
        return found
    examine(annotations, found)

    from tbps.models.inputs import cut_captions  # imports PyTorch

    try:
        found.cut_captions = cut_captions(settings, annotations.table.captions)
    except UserError as error:
        found.warnings.append(Fault("no_tokenizer", f"Cut captions were not counted. {error}"))
    return found
