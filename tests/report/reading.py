"""Runs `autonvtx report` in this process and parses what it writes."""

import base64
import csv
import gzip
import io
import json
import re
from contextlib import redirect_stdout

from autonvtx.commands.main import main


def command(*words, status=0):
    with redirect_stdout(io.StringIO()) as out:
        assert main([str(word) for word in words]) == status
    return out.getvalue()


def report(path, kind="text"):
    return command("report", path, "--format", kind)


def document(path):
    return json.loads(report(path, "json"))


def rows(path):
    return list(csv.DictReader(io.StringIO(report(path, "csv"))))


def unpacked(page):
    """The HTML page with its data spelled out, and without its library."""
    page = re.sub(r'<script type="text/plain" id="library">[^<]*', "", page)
    data = r'(?<=<script type="text/plain">)[^<]*'
    return re.sub(data, lambda found: gzip.decompress(base64.b64decode(found[0])).decode(), page)


def in_ms(times):
    return {name: round(time / 1e6, 3) for name, time in times.items() if time}


def ranges_in_ms(path, key):
    return in_ms({entry["name"]: entry[key] for entry in document(path)["ranges"]})
