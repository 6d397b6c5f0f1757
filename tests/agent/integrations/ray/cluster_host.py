"""Starts a Ray cluster that knows nothing of autonvtx, and runs commands beside it.

It runs inside `loopback`, whose network no other process can join. So the tests send it commands,
one JSON object a line. Usage: cluster_host.py PYTHON_WITHOUT_AUTONVTX FOLDER_TO_HIDE
"""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

SMALL = {"num_cpus": 4, "object_store_memory": 100_000_000, "node_ip_address": "127.0.0.1"}


def python_apart(*folders):
    """A Python that has its own copy of these folders, or None if the system permits none."""
    mounts = "".join(
        shlex.join(["mount", "--bind", tempfile.mkdtemp(dir="."), str(folder)]) + " && "
        for folder in folders
    )
    for flags in ("-m", "-rm") if shutil.which("unshare") else ():
        command = ["unshare", flags, "sh", "-c", mounts + 'exec "$0" "$@"', sys.executable]
        if subprocess.run([*command, "-c", ""]).returncode == 0:
            script = Path("python-apart").absolute()
            script.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
            script.chmod(0o755)
            return str(script)
    return None


def serve(cluster, bare_python, hidden):
    head = cluster.add_node(resources={"head": 100}, include_dashboard=False, **SMALL)
    spools = Path(head.get_session_dir_path(), "autonvtx")
    spools.mkdir()
    # `far` sees neither the drivers' run folders nor what the head's workers write.
    far_python = python_apart(hidden, spools)
    with mock.patch.object(sys, "executable", far_python or sys.executable):
        cluster.add_node(resources={"far": 100}, **SMALL)
    with mock.patch.object(sys, "executable", bare_python):
        cluster.add_node(resources={"bare": 100}, **{**SMALL, "num_cpus": 0})
    print(json.dumps({"spools": str(spools), "is_apart": bool(far_python)}), flush=True)
    for request in map(json.loads, sys.stdin):
        done = subprocess.run(
            request["command"],
            env={**os.environ, "CLUSTER": cluster.address, **request["env"]},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
        )
        print(json.dumps([done.returncode, done.stdout, done.stderr]), flush=True)


def main():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    # In /tmp, as a socket's path must be short.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as temporary:
        os.environ.update(RAY_TMPDIR=temporary, RAY_enable_worker_prestart="0")
        # Not `ray start`, which adds no node under the settings that keep Ray on loopback.
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        try:
            serve(cluster, *sys.argv[1:])
        finally:
            cluster.shutdown()


if __name__ == "__main__":
    main()
