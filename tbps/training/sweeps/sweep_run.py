"""One run of a sweep. As a program, it reads its job from standard input, and ends if the sweep's process dies."""

import json
import os
import sys
import threading
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tbps.models.run_folder import METRICS, SETTINGS, read_metrics, read_record
from tbps.settings.plugins import load_plugins
from tbps.training.api import train
from tbps.utils.aliases import Flags
from tbps.utils.directory import read_json, write_text
from tbps.utils.environment import collect_garbage_rarely
from tbps.utils.errors import Interrupted, UserError
from tbps.utils.logs import start_logging

RESULT = Path("test.json")
TEST_OPTIONS = Path(".test_options")  # what the sweep asked of that result
ERROR = Path("error.txt")


@dataclass(frozen=True)
class SweepRun:
    """One variant with one seed."""

    name: str
    folder: Path
    flags: Flags
    test: Flags
    epochs: int

    def is_finished(self) -> bool:
        """Whether it has trained to its last epoch, and its selected model has been tested as the sweep asks."""
        if not all((self.folder / file).is_file() for file in (RESULT, METRICS, SETTINGS)):
            return False
        result, record = read_json(self.folder / RESULT), read_record(self.folder)
        if read_metrics(self.folder)[-1]["epoch"] + 1 < self.epochs or result["split"] != self.test.get(
            "split", "test"
        ):
            return False
        asked = self.folder / TEST_OPTIONS
        if (read_json(asked) if asked.is_file() else {}) != json.loads(json.dumps(self.test, default=str)):
            return False
        return not record or (result.get("run_id"), result.get("step")) == (record["run_id"], record["selected_step"])

    def run(self, **more: Any) -> None:
        """Trains or resumes, and then tests. A failure is written to error.txt, and raised."""
        (self.folder / ERROR).unlink(missing_ok=True)
        try:
            flags = self.flags | more
            trained = train(**flags, checkpoint_dir=self.folder, resume=True)
            machine = {name: flags[name] for name in ("device", "gpus", "num_workers") if name in flags}
            trained.test(**machine | self.test, json=self.folder / RESULT, log_dir=self.folder)
            write_text(self.folder / TEST_OPTIONS, json.dumps(self.test, default=str))
        except Interrupted:
            raise
        except Exception as error:
            write_text(self.folder / ERROR, f"{error}\n" if isinstance(error, UserError) else traceback.format_exc())
            raise


def _exit_with_the_sweep() -> None:
    """The pipe closes when the sweep's process is killed. The run's last checkpoint stays whole."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    os._exit(137)


def main() -> int:
    """Runs the job that the sweep sends, and returns the exit status."""
    collect_garbage_rarely()
    job = json.loads(sys.stdin.readline())
    threading.Thread(target=_exit_with_the_sweep, daemon=True).start()
    sys.path.extend(folder for folder in job["path"] if folder not in sys.path)
    start_logging()
    try:
        load_plugins(job["modules"])
        SweepRun(**job["run"] | {"folder": Path(job["run"]["folder"])}).run(**job["more"])
    except Interrupted as stop:
        return stop.exit_status
    except KeyboardInterrupt:
        return 130
    except UserError:
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
