"""The description that a bundle and an ONNX export share, and finding either by path or hub id. Needs no PyTorch."""

import re
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError

from tbps.settings import Flags
from tbps.utils import (
    PathLike,
    Plain,
    UserError,
    check_format,
    download,
    fetching,
    limits,
    read_json,
    read_text,
    split_revision,
    write_text,
)

FORMAT_VERSION = 2
DESCRIPTION = "tbps.json"
TOKENIZER = "tokenizer.json"
WEIGHTS = "model.safetensors"
LARGE_BYTES = 100_000_000  # of weights. Above this, opening a model is slow enough to be worth avoiding
DIGESTS = "training_digests.npz"
UNFINISHED = "unfinished"  # an export is written into this folder within its own, which the next attempt clears


class Provenance(BaseModel):
    """Where an exported model came from. The defaults are for a model whose training is not known."""

    written_by: str = "tbps"  # the code base that trained it
    trained_on: str | None = None
    selected_on: str = "unknown"
    epoch: int | None = None
    made_splits: list[str] = []  # which splits its run had to make
    seen_completely: bool = False  # whether `DIGESTS` lists every image that it was trained on


class Preparation(BaseModel):
    """How images and text become the inputs of the ONNX graphs."""

    image_size: tuple[int, int]
    resample: Literal[2, 3]  # Pillow's number for bilinear or bicubic
    length: int = Field(ge=1, le=limits.CAPTION_CHARACTERS)
    keeps_end_token: bool
    drops_punctuation: bool


class ExportInfo(BaseModel):
    """The content of tbps.json."""

    format_version: int = FORMAT_VERSION
    format: Literal["bundle", "onnx"]
    versions: dict[str, str]
    origin: Provenance
    settings: Flags
    parts: Plain  # a `PartsRecord`, whose tokenizer's vocabulary is in `TOKENIZER`
    fingerprint: str  # that of the model which it was made from
    tokenizer_digest: str
    preparation: Preparation
    width: int  # of an embedding
    scoring_options: Plain = {}  # as the model gave them. Earlier releases noted none
    int8: bool = False
    files: dict[str, int] = {}  # the size of each of the others, in bytes

    def write(self, folder: Path) -> None:
        """Completes the export in `folder`, whose other files are there already."""
        tokenizer = dict(self.parts["tokenizer"])
        kind = "words" if "words" in tokenizer else "pieces"
        write_text(folder / TOKENIZER, tokenizer[kind])
        parts = self.parts | {"tokenizer": tokenizer | {kind: TOKENIZER}}
        files = {path.name: path.stat().st_size for path in sorted(folder.iterdir()) if path.name != "README.md"}
        written = self.model_copy(update={"parts": parts, "files": files})
        write_text(folder / DESCRIPTION, written.model_dump_json(indent=2))

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Reads an export's tbps.json, and checks that none of its other files is missing or cut short."""
        found = cls._parse(folder / DESCRIPTION)
        for name, size in found.files.items():
            if not (folder / name).is_file() or (folder / name).stat().st_size != size:
                raise UserError(f"{folder / name} is missing or damaged. Copy the whole export again.")
        return found

    @classmethod
    def _parse(cls, file: Path) -> Self:
        content = read_json(file)
        check_format(file, content.get("format_version", 1) if isinstance(content, dict) else 1, FORMAT_VERSION)
        try:
            found = cls.model_validate(content)
        except ValidationError as error:
            place = ".".join(map(str, error.errors()[0]["loc"])) or "its content"
            raise UserError(
                f"{file} does not describe an export of tbps: {place} is missing or wrong. Export it again."
            ) from None
        if outside := [name for name in found.files if not re.fullmatch(r"\w[\w.]*", name)]:
            raise UserError(f"{file} names the file {outside[0]!r}, which is not in its own folder. Export it again.")
        return found

    def whole_parts(self, folder: Path) -> Any:
        """Gives the `PartsRecord`, with its tokenizer's vocabulary."""
        tokenizer = dict(self.parts["tokenizer"])
        tokenizer["words" if "words" in tokenizer else "pieces"] = read_text(folder / TOKENIZER)
        return self.parts | {"tokenizer": tokenizer}


def is_hub_id(name: str) -> bool:
    """Tells whether `name` has the form OWNER/NAME, and cannot be meant as a path."""
    form = re.fullmatch(r"[\w-][\w.-]*/[\w.-]+(@[\w./-]+)?", name)
    owner = name.partition("/")[0]
    return bool(form) and owner != "runs" and not Path(owner).exists() and not name.endswith((".tar", ".pth", ".pt"))


def find_export(place: PathLike) -> Path | None:
    """Finds the folder of the export that this path or hub id names. Gives None if it names something else."""
    path = Path(place)
    if path.name == DESCRIPTION or path.suffix in (".onnx", ".safetensors"):
        path = path.parent
    if (path / DESCRIPTION).is_file():
        return path
    if not is_hub_id(name := str(place)):
        return None
    with fetching(name, "There is no checkpoint of that name here either. Check the path, or the hub id."):
        file = download(name, DESCRIPTION)
        for other in ExportInfo._parse(file).files:
            download(f"{split_revision(name)[0]}@{file.parent.name}", other)
    return file.parent


def recorded_place(given: PathLike, found: Path) -> str:
    """Gives what an index notes in order to find a model again: its absolute path, or its hub id with the commit."""
    return f"{split_revision(str(given))[0]}@{found.name}" if is_hub_id(str(given)) else str(found.resolve())
