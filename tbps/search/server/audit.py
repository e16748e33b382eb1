"""The log of who asked for what, with a line of JSON for each request."""

import json
import os
from datetime import datetime
from pathlib import Path

from tbps.utils.errors import UserError

FORMAT_VERSION = 1


class AuditLog:
    """The file is opened for each line, so it can be rotated at any time."""

    def __init__(self, file: Path) -> None:
        self.file = file

    def write(self, **event: object) -> None:
        """A request is only answered once this has returned."""
        now = datetime.now().astimezone().isoformat(timespec="seconds")
        line = json.dumps({"time": now, **event, "format_version": FORMAT_VERSION}) + "\n"
        try:
            with open(self.file, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(line.encode())
        except OSError as error:
            raise UserError(f"Nothing is served while the audit log cannot be written: {error}.") from None
