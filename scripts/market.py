"""Trains and tests on Market-1501, and prints the table. Run it again to go on after a stop."""

import argparse
import sys
from pathlib import Path
from typing import Any

import tbps
from tbps.evaluation.comparison import render
from tbps.evaluation.results import seen_warning, with_interval
from tbps.settings import resolve
from tbps.utils.directory import makedir, write_text
from tbps.utils.logs import start_logging
from tbps.utils.process import collect_garbage_rarely

SEARCHES = {"t2i": "Attributes", "t2i_seen": "Seen categories", "t2i_unseen": "Unseen categories", "i2i": "Photo"}
# The baselines take these settings from the recipe. They are trained and scored at the size that it trains on.
SHARED = {"backbone", "image_positions"}
TRAINED_ALIKE = {"frozen_layers", "patch_dropout", "batch_size", "select_on", "holdout", "precision"}
PLAIN = Path(__file__).with_name("market_plain.toml")


def score_models(options: argparse.Namespace) -> dict[str, list[tbps.Result]]:
    """Trains each model, and returns its result on Market-1501, and then on the other set."""
    market = {"image_dir": options.market, "anno_dir": options.anno_dir}
    settings = resolve({"recipe": options.recipe})
    backbone = settings.model_dump(include=SHARED) | {"image_size": settings.training_size}
    trainings = {"market": {"recipe": options.recipe}}
    if options.baselines:
        alike = settings.model_dump(include=TRAINED_ALIKE, exclude_defaults=True)
        trainings |= {"plain": {"recipe": PLAIN} | backbone | alike, "untuned": {}}
    results = {}
    for name, training in trainings.items():
        makedir(folder := options.out / name)
        if training:
            tbps.train(**training, **market, checkpoint_dir=folder, resume=True)
        model: dict[str, Any] = {"model_path": folder} if training else backbone
        results[name] = [tbps.test(**model, **market, json=folder / "test.json", report=folder / "report.html")]
        if options.also_test_on:
            results[name].append(tbps.test(**model, image_dir=options.also_test_on, json=folder / "test_other.json"))
    return results


def table(results: dict[str, list[tbps.Result]]) -> str:
    """Makes a table in Markdown, with a row for each search and model."""
    rows = [["Tested on", "Search", "Model", "Rank-1", "mAP", "mAP_trapezoid"]]
    for place, direction, search in [*((0, *item) for item in SEARCHES.items()), (1, "t2i", "Free sentences")]:
        for name, own in results.items():
            if place < len(own) and direction in (result := own[place]):
                tested_on = "; ".join(filter(None, [result["tested_on"], seen_warning(result)]))
                scores = [with_interval(result, direction, metric) for metric in ("rank1", "mAP")]
                trapezoid = result.get("mAP_trapezoid", {}).get(direction)
                rows.append([tested_on, search, name, *scores, "" if trapezoid is None else f"{trapezoid:.2f}"])
    return render(rows, "markdown")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("market", help="the released folder")
    parser.add_argument("--anno_dir", help="market_attribute.mat, if it is not in that folder")
    parser.add_argument("--out", type=Path, default=Path("runs/market"), help="default: runs/market")
    parser.add_argument("--recipe", default="market", help="default: market")
    parser.add_argument("--baselines", action="store_true", help="add a plain fine-tuning and the untuned backbone")
    parser.add_argument("--also_test_on", metavar="FOLDER", help="a data set with free sentences")
    options = parser.parse_args()
    if options.also_test_on and not Path(options.also_test_on).is_dir():  # said now, and not after the training
        parser.error(f"--also_test_on {options.also_test_on} is not a folder")
    collect_garbage_rarely()
    start_logging()
    try:
        text = table(score_models(options))
    except (tbps.UserError, tbps.Interrupted) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    write_text(options.out / "table.md", text + "\n")
    print(f"\n{text}\n\nTable: {options.out / 'table.md'}\nReport: {options.out / 'market/report.html'}")


if __name__ == "__main__":
    main()
