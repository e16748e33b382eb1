"""Contact sheets: the matches of a search, in one picture."""

from pathlib import Path

from PIL import Image, ImageDraw, ImageOps

from tbps.datasets.images import jpeg as jpeg  # released under this module's name
from tbps.datasets.images import load_image
from tbps.errors import UnreadableImage, UserError
from tbps.utils.directory import atomic_file

CELL = (96, 224)
SHEET_COLUMNS = 10
SHEET_IMAGES = 500


def write_contact_sheet(matches: list[tuple[str, float]], path: Path) -> None:
    """Each image over its place and score."""
    if not (kind := Image.registered_extensions().get(path.suffix.lower())) or kind not in ("PNG", "JPEG", "WEBP"):
        raise UserError(f"--sheet {path}: end the name with .png, .jpg or .webp.")
    if not 0 < len(matches) <= SHEET_IMAGES:
        raise UserError(f"A contact sheet holds from 1 to {SHEET_IMAGES} images, not {len(matches)}. Change --top_k.")
    width, height = CELL[0] + 8, CELL[1] + 28
    rows = -(-len(matches) // SHEET_COLUMNS)
    sheet = Image.new("RGB", (width * min(len(matches), SHEET_COLUMNS) + 8, height * rows + 8), "white")
    pen = ImageDraw.Draw(sheet)
    for number, (file, score) in enumerate(matches):
        x, y = 8 + number % SHEET_COLUMNS * width, 8 + number // SHEET_COLUMNS * height
        try:
            sheet.paste(ImageOps.pad(load_image(Path(file)), CELL, color="white"), (x, y))
        except UnreadableImage:
            pen.text((x, y + CELL[1] // 2), "unreadable now", "black", font_size=13)
        pen.text((x, y + CELL[1] + 3), f"{number + 1}.  {score:.3f}", "black", font_size=13)
    with atomic_file(path) as output:
        sheet.save(output, kind)
