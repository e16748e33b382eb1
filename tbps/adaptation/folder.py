"""What `tbps adapt` keeps in its run's folder, beside the run."""

from pathlib import Path

from tbps.utils.aliases import Plain
from tbps.utils.directory import makedir, read_json, write_json
from tbps.utils.errors import UserError

FORMAT_VERSION = 1
OPTIONS, CROPS, LABELS = Path("data/options.json"), Path("data/crops"), Path("data/labels.jsonl")


def claim_folder(out: Path, options: Plain) -> None:
    """Refuses a folder that holds anything else than the same command's earlier work."""
    options = {"format_version": FORMAT_VERSION, **options}
    if (out / OPTIONS).is_file():
        earlier = read_json(out / OPTIONS)
        has_begun = (out / LABELS).exists() or (out / CROPS).exists()
        if has_begun and (changed := [name for name in options if options[name] != earlier.get(name)]):
            raise UserError(
                f"{out} was begun with the {changed[0]} {earlier.get(changed[0])!r}. Repeat that, or change --out."
            )
    elif out.is_file() or any(path.is_file() for path in out.rglob("[!.]*")):
        raise UserError(f"--out {out} already holds something. Choose a new or empty folder.")
    makedir((out / OPTIONS).parent)
    write_json(options, out / OPTIONS)
