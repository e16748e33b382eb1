"""The commands that prepare data, and that train, score and export models. Each has its flags and its printing."""

import shlex
import sys
from json import dumps
from typing import TYPE_CHECKING, Any

import tbps
from tbps.adaptation import CAPTIONS_EACH, DEFAULT_CAPTIONER
from tbps.cli.parser import Parser, argument, command, repeatable, setting_flags, switch
from tbps.datasets import abridged
from tbps.settings import ABOUT, LISTED_RECIPES, PLUGIN_SETTINGS, scopes
from tbps.utils import is_first_process, write_json

if TYPE_CHECKING:
    from tbps.evaluation.comparison import Comparison
    from tbps.training.checking import Audit

LISTED_FAULTS = 50  # of one kind, in the text of `check`
# What these settings mean on the commands that use a model, and do not train one.
SCORING_HELP = {
    "model_path": "the model: a checkpoint, a run's folder for its best one, or an export's folder or hub id",
    "backbone": "in place of --model_path: a CLIP, SigLIP or open_clip hub id or folder, used untuned",
    "language_model": "the BERT that a checkpoint of NAFS was made with",
    "batch_size": "how many images or captions to encode at once",
    "checkpoint_dir": "the same as --model_path",
    "log_dir": "folder for test.log, and for the report",
    "gpus": "the GPU to use, such as 1",
}
RESUMABLE_OUT = argument("--out", "DIR", "a new folder, or that of an interrupted run", required=True)
PER_TRACK = argument("--per_track", "N", "crops of each track", type=int, default=scopes.CROPS_EACH)
DETECT = switch("--detect", "the files are whole frames and videos: find the people")
DETECTOR = argument("--detector", "ID", f"an ONNX file, a hub id or a folder (default: {scopes.DEFAULT_DETECTOR})")
DETECTION_THRESHOLD = argument(
    "--detection_threshold",
    "X",
    "the least confidence of a detection (default: 0.3 for ONNX, 0.9 for DETR and YOLOS, else 0.5)",
    type=float,
)
FPS = argument("--fps", "X", f"frames to look at a second (default: {scopes.DEFAULT_FPS:g})", type=float)


def _training_flags(parser: Parser, *, hidden: bool = False) -> None:
    """Adds a flag for every setting. The help shows only the common ones and the plug-ins', unless it is --help-all."""
    names = [name for name, about in ABOUT.items() if about.flag and name != "plugin"]
    shown = [name for name in names if parser.every_flag or ABOUT[name].common or name in PLUGIN_SETTINGS]
    parser.add_settings(shown, defaults=parser.recipe, hidden=hidden)
    parser.add_settings([name for name in names if name not in shown], hidden=True)


def plugin_flags(parser: Parser) -> None:
    """Adds a flag for each setting of the plug-ins that have been loaded."""
    parser.add_settings(sorted(PLUGIN_SETTINGS))


@command(
    "train a model",
    switch("--dry_run", "take a few steps, and estimate time, memory and disk"),
    lambda parser: parser.add_argument("--help-all", action="help", help="show this help with every flag, and exit"),
    _training_flags,
    usage="tbps train [--recipe NAME] [flags]",
    epilog=f"Recipes: {LISTED_RECIPES}. A flag --X that takes no value is turned off by --no_X.",
)
def train(**options: Any) -> None:
    outcome = tbps.train(**options)
    if options["dry_run"] and is_first_process():
        print(f"\n{outcome}")


@command(
    "train and test each variant with each seed",
    argument("file", "FILE.toml", "the recipe, the seeds, and the variants or a grid"),
    argument("--out", "DIR", "each run goes into DIR/<variant>/seed_N", required=True),
    lambda parser: _training_flags(parser, hidden=True),
    epilog="It also takes the flags of `tbps train`, which override the file's [settings].",
)
def sweep(file: str, out: str, **settings: Any) -> int:
    outcome = tbps.sweep(file, out, **settings)
    if outcome.finished:
        print()
        _print_table(tbps.compare(out), "text")
    if outcome.elsewhere:
        print(f"Other processes are still at work on: {', '.join(outcome.elsewhere)}.")
    for name, cause in outcome.failed.items():
        print(f"{name} failed: {cause}", file=sys.stderr)
    return 1 if outcome.failed else 0


@command(
    "score a model on a split",
    argument("--split", choices=("val", "test"), default="test"),
    argument("--epoch_start", "N", "score each <epoch>.pth.tar of a folder from N on", type=int),
    argument("--json", "FILE", "write the result here too; it is always kept in the run's folder"),
    argument("--save_scores", "FILE.npy", "write the plain scores, captions by images"),
    argument("--save_features", "FILE.npz", "write the embeddings of the images and captions, with their ids"),
    argument("--figure", "FILE.pdf", "draw the top ten images of each --query; also .png or .svg"),
    repeatable("--query", "TEXT_OR_NUMBER", "a caption of the split, a part of one, or its number from 0"),
    repeatable("--word", "WORD", "draw a heat map of where this word looks, in place of the top ten"),
    argument("--beside", "MODEL", "a second model for the figure"),
    argument("--report", "FILE", "write a report (default: in the run's folder)", nargs="?", const=""),
    argument("--scores", "FILE.npy", "score this matrix of captions by images, and not a model"),
    setting_flags((*scopes.SCORING, *scopes.TEST_DATA), SCORING_HELP),
    plugin_flags,
    lambda parser: parser.add_settings((*scopes.NAFS_SHAPE, *scopes.NAFS_TRAINING_FLAGS), hidden=True),
    switch("--detect", "the images are whole frames, annotated with boxes"),
    DETECTOR,
    DETECTION_THRESHOLD,
    usage="tbps test --model_path M --image_dir D [flags]",
)
def test(report: str | None, **options: Any) -> None:
    tbps.test(report=True if report == "" else report, **options)


@command(
    "one table of several runs",
    argument("runs", "RUN", "a run's log folder, or a folder with runs below it", nargs="+"),
    argument("--format", choices=("text", "markdown", "csv", "latex", "json"), default="text"),
    argument("--baseline", "NAME", "add each row's paired difference from the row of this name"),
    argument("--split", help="only the rows of this split", choices=("val", "test")),
    argument("--plot", "FILE.png", "draw the runs' curves together; also .pdf or .svg"),
    log="warnings",
)
def compare(runs: list[str], format: str, plugin: object = None, **options: Any) -> None:
    _print_table(tbps.compare(*runs, **options), format)


def _print_table(rows: "Comparison", style: str) -> None:
    """Prints the table, and for a reader what its numbers mean."""
    print(rows.format(style))
    if style in ("text", "markdown"):
        print('\nScores are in percent. They are text to image, except those marked "by photo".')
        print("One run: [95% interval]. Several seeds: mean ± standard deviation.")
        if "difference" in rows[0]:
            print("Differences are paired, with a 95% interval over identities and seeds.")
            print("That needs three seeds and ten people. A difference without one says nothing about the methods.")


@command(
    "write a model in a form to hand on, with its model card",
    argument("model", "MODEL", "a checkpoint, a run's folder or a bundle", nargs="?"),
    argument("--out", "DIR", "a new or empty folder", required=True),
    argument("--format", choices=("bundle", "transformers", "onnx"), default="bundle"),
    switch("--int8", "with onnx: smaller, and faster on a CPU"),
    setting_flags(
        ("backbone", "language_model", "tokenizer", "image_size", "image_positions", "flip_test", "CMPM"),
        {
            "backbone": "in place of MODEL: a CLIP or SigLIP hub id or folder, to export untuned",
            "language_model": SCORING_HELP["language_model"],
            "CMPM": "for NAFS: export only its global score",
        },
    ),
)
def export(model: str | None, out: str, **options: Any) -> None:
    folder = tbps.export_model(model, out, **options)
    size = sum(file.stat().st_size for file in folder.iterdir())
    print(f"Wrote {folder} ({size / 1e6:,.1f} MB). Read its README.md, the model card, before you share it.")


@command(
    "write a generated data set in CUHK-PEDES's layout",
    argument("folder", "DIR"),
    argument("--identities", "N", "how many people to draw", type=int, default=300),
    log="warnings",
)
def sample(folder: str, identities: int, **_: object) -> None:
    print(f"Wrote {identities} people to {tbps.sample(folder, identities)}")


@command(
    "audit a data set, and change nothing",
    argument("--json", "FILE", "the findings as JSON, printed or in FILE", nargs="?", const="-"),
    setting_flags(("image_dir", "anno_dir", "columns", "fields", "recipe", "backbone", "language_model", "max_length")),
    log="stderr",
)
def check(json: str | None, **settings: Any) -> int:
    audit = tbps.check(**settings)
    findings = {name: [item._asdict() for item in getattr(audit, name)] for name in ("faults", "warnings")}
    content = vars(audit) | findings
    print(dumps(content, indent=2) if json == "-" else _audit_text(audit))
    if json is not None and json != "-":
        write_json(content, json)
    return 2 if audit.faults else 0


def _audit_text(audit: "Audit") -> str:
    lines = [audit.description] if audit.description else []
    if audit.cut_captions:
        wording = "{tokenizer} cuts {captions:,} captions ({percent:.1f}%) at {max_length} tokens."
        lines.append(wording.format(**audit.cut_captions))
    lines += [f"fault: {message}" for message in abridged(audit.faults, LISTED_FAULTS)]
    lines += [f"warning: {message}" for message in abridged(audit.warnings)]
    return "\n".join([*lines, f"{len(audit.faults):,} faults, {len(audit.warnings):,} warnings."])


@command(
    "write the people in pictures and videos as a data set, ready for captions",
    argument("folder", "FOLDER", "a folder, or one file"),
    RESUMABLE_OUT,
    PER_TRACK,
    setting_flags(scopes.MACHINE, SCORING_HELP),
    DETECTOR,
    DETECTION_THRESHOLD,
    FPS,
)
def crop(folder: str, out: str, **options: Any) -> None:
    written = tbps.crop(folder, out, **options)
    for message in written.messages:
        print(message, file=sys.stderr)
    print(f"Wrote {written.crops:,} crops of {written.people:,} people or tracks. Describe them in {written.table}.")


@command(
    "let a model describe crops, for training",
    argument("folder", "FOLDER", "a folder of person crops, such as `tbps crop` writes"),
    argument("--out", "FILE", "a new .jsonl, .json, .csv or .parquet file", required=True),
    argument(
        "--captioner",
        "ID",
        "an image-to-text model; or a CLIP or SigLIP model or a run, to compose captions from attributes",
        default=DEFAULT_CAPTIONER,
    ),
    argument("--per_image", "N", "captions to ask for", type=int, default=CAPTIONS_EACH),
    setting_flags(
        scopes.CAPTION,
        SCORING_HELP | {"batch_size": "how many images to describe at once", "seed": "seed of the wording"},
    ),
)
def caption(folder: str, out: str, **options: Any) -> None:
    written = tbps.caption(folder, out, **options)
    if not is_first_process():
        return
    for message in written.messages:
        print(message, file=sys.stderr)
    print(f"Wrote {written.captions:,} model-labelled captions of {written.images:,} images to {written.table}.")
    if written.dropped or written.undescribed:
        print(
            f"Dropped {written.dropped:,} answers that were empty, degenerate or repeated. "
            f"{written.undescribed:,} images have no caption, and are left out."
        )
    place = shlex.join(["--image_dir", folder, "--anno_dir", out])
    print(f"Read some of them, and then train with: tbps train --recipe pretrain {place} --validate_on DATA")


@command(
    "make a model better on your own cameras, with no labels",
    argument("folder", "FOLDER", "a folder of crops, or with --detect of footage"),
    RESUMABLE_OUT,
    DETECT,
    switch("--track_folders", "the crops lie in folders CAMERA/TRACK"),
    PER_TRACK,
    argument("--captioner", "ID", "a model that describes the tracks, as in `tbps caption`"),
    setting_flags(
        scopes.ADAPT,
        {
            "init_from": "the model to adapt: a checkpoint or a run's folder",
            "backbone": "in place of --init_from: an untuned model",
            "validate_on": "a data set with descriptions, to judge by in place of held-out tracks",
            "image_size": "height x width, if not that of --init_from",
        },
        recipe="adapt",
    ),
    DETECTOR,
)
def adapt(folder: str, out: str, **options: Any) -> None:
    outcome = tbps.adapt(folder, out, **options)
    if is_first_process():
        print(outcome)


@command(
    "make a model several times as quick, from crops with no labels",
    argument("folder", "FOLDER", "a folder of crops, such as `tbps crop` writes"),
    RESUMABLE_OUT,
    setting_flags(
        scopes.DISTIL,
        {
            "init_from": "the teacher: a checkpoint or a run's folder",
            "backbone": "in place of --init_from: an untuned teacher",
            "validate_on": "a data set with descriptions, to score after each epoch",
            "image_size": "height x width of the small model's input",
        },
        recipe="small",
    ),
)
def distil(folder: str, out: str, **settings: Any) -> None:
    tbps.distil(folder, out, **settings)
