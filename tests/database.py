"""A real PostgreSQL, started by the project's own script."""

import os
import shutil
import subprocess
import tempfile
from itertools import count
from pathlib import Path

import psycopg
import pytest

from tests.helpers import ROOT


class Server:
    def __init__(self):
        self.folder, self._names = Path(tempfile.mkdtemp(prefix="tbps")), count()  # a socket's path has to be short
        self.url = None

    def run(self, action):
        done = subprocess.run(
            ["bash", ROOT / "scripts/postgres.sh", action, self.folder], capture_output=True, text=True
        )
        if "Install PostgreSQL" in done.stderr and not os.environ.get("CI"):
            pytest.skip(done.stderr)
        assert done.returncode == 0, done.stderr
        self.url = done.stdout.strip() or self.url

    def sql(self, query, url=None):
        with psycopg.connect(url or self.url, autocommit=True) as connection:
            cursor = connection.execute(query)
            return cursor.fetchall() if cursor.description else None

    def new_database(self):
        self.sql(f"CREATE DATABASE {(name := f'test_{next(self._names)}')}")
        return self.url.replace("/postgres?", f"/{name}?")

    def everything_in(self, url):
        """The files of its tables and their indexes, once all that is in memory has been written."""
        self.sql("CHECKPOINT")
        ((oid,),) = self.sql("SELECT oid FROM pg_database WHERE datname = current_database()", url)
        return b"".join(file.read_bytes() for file in (self.folder / f"data/base/{oid}").iterdir())


def running_server():
    (server := Server()).run("start")
    server.sql("ALTER SYSTEM SET fsync = off"), server.sql("SELECT pg_reload_conf()")
    yield server
    server.run("stop")
    shutil.rmtree(server.folder)
