"""Compiles the agent's C modules. It works without them, so one that fails is left out."""

import os
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# The suffix names the Python and the machine, so no other that is lent the agent will load it.
SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")


class Compile(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        for source in sorted(Path(self.root, "autonvtx").rglob("*.c")):
            in_checkout = source.with_name(source.stem + SUFFIX)
            try:
                if version == "editable":
                    # It may be out of date, and overwriting would crash a job that uses it.
                    in_checkout.unlink(missing_ok=True)
                library = self._compile(source, Path(self._scratch.name, in_checkout.name))
                if version == "editable":
                    shutil.copy(library, in_checkout)
                else:
                    in_wheel = in_checkout.relative_to(self.root)
                    build_data["force_include"][str(library)] = str(in_wheel)
                    build_data.update(pure_python=False, infer_tag=True)
            except (OSError, ValueError, subprocess.CalledProcessError) as error:
                self.app.display_warning(f"autonvtx will use Python for {source.name}: {error}")

    def _compile(self, source: Path, output: Path) -> Path:
        compiler = shlex.split(os.environ.get("CC") or "cc")
        headers = {f"-I{sysconfig.get_path(name)}" for name in ("include", "platinclude")}
        command = [*compiler, "-O2", "-shared", "-fPIC", *headers, str(source), "-o", str(output)]
        subprocess.run(command, cwd=self.root, check=True)
        return output.resolve(strict=True)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
