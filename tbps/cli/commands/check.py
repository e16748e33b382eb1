"""`tbps check`"""

import json
import sys
from argparse import Namespace
from collections import Counter

from tbps.datasets.findings import Audit
from tbps.settings import Flags
from tbps.training.checking import check
from tbps.utils.directory import write_json
from tbps.utils.logs import start_logging

LISTED = 50  # findings of one kind, in the text


def run(options: Namespace, flags: Flags) -> int:
    start_logging(console=sys.stderr)
    found = check(**flags)
    plain = vars(found) | {name: [item._asdict() for item in getattr(found, name)] for name in ("faults", "warnings")}
    print(json.dumps(plain, indent=2) if options.json == "-" else _text(found))
    if options.json not in (None, "-"):
        write_json(plain, options.json)
    return 2 if found.faults else 0


def _text(found: Audit) -> str:
    lines = [found.description] if found.description else []
    if found.cut_captions:
        wording = "{tokenizer} cuts {captions:,} captions ({percent:.1f}%) at {max_length} tokens."
        lines.append(wording.format(**found.cut_captions))
    for title, findings in (("fault", found.faults), ("warning", found.warnings)):
        seen: Counter[str] = Counter()
        for kind, message in findings:
            seen[kind] += 1
            if seen[kind] <= LISTED:
                lines.append(f"{title}: {message}")
        lines += [
            f"{n - LISTED:,} more of the kind {kind}: --json lists all." for kind, n in seen.items() if n > LISTED
        ]
    return "\n".join([*lines, f"{len(found.faults):,} faults, {len(found.warnings):,} warnings."])
