"""A real Nsight Systems, and the NVTX ranges in its reports."""

import atexit
import shutil
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

from tests.support.jobs import Range, without_extras

_PUSH_POP, _START_END, _DOMAIN_NAME, _CATEGORY_NAME = 59, 60, 75, 33
ON_OUR_WINDOW = ("-c", "nvtx", "-p", "capture@autonvtx", "--capture-range-end=stop")


class Nsys:
    def __init__(self, path):
        self.path = Path(path)

    def profile(self, report, *options):
        """The start of a command line that profiles what follows it."""
        quiet = ("-t", "nvtx", "-s", "none", "--cpuctxsw=none")
        # An ending nsys deletes the temporary files of any other version that runs beside it.
        private = tempfile.mkdtemp()
        atexit.register(shutil.rmtree, private, ignore_errors=True)
        return ["env", f"TMPDIR={private}", self.path, "profile", *quiet, "-o", report, *options]

    def export(self, report):
        database = Path(report).with_suffix(".sqlite")
        command = [self.path, "export", "-t", "sqlite", "-f", "true", "-o", database, report]
        subprocess.run(command, check=True, capture_output=True)
        return database

    def ranges(self, report, extras=False):
        with closing(sqlite3.connect(self.export(report))) as database:
            tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
            if "NVTX_EVENTS" not in tables:
                return []
            rows = database.execute(
                """SELECT eventType, coalesce(text, value), domainId, category, start, end,
                          coalesce(int64Value, doubleValue), globalTid >> 24 & 0xFFFFFF,
                          globalTid & 0xFFFFFF
                   FROM NVTX_EVENTS LEFT JOIN StringIds ON id = textId ORDER BY start"""
            ).fetchall()
        domains = {(r[7], r[2]): r[1] for r in rows if r[0] == _DOMAIN_NAME}
        categories = {(r[7], r[2], r[3]): r[1] for r in rows if r[0] == _CATEGORY_NAME}
        ranges = [
            Range(
                name,
                domains.get((pid, domain), ""),
                categories.get((pid, domain, category)),
                *(start, end, payload, pid, thread),
            )
            for kind, name, domain, category, start, end, payload, pid, thread in rows
            if kind in (_PUSH_POP, _START_END)
        ]
        return ranges if extras else without_extras(ranges)
