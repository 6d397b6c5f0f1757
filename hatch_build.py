"""Compiles the recorder's cursor. Where that fails, the package is built without it."""

import os
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCE = Path("autonvtx/agent/tools/recorder/compiled_cursor.c")
# The suffix names the Python and the machine, so no other that is lent the agent will load it.
LIBRARY = SOURCE.with_name(SOURCE.stem + sysconfig.get_config_var("EXT_SUFFIX"))


class CompileCursor(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        try:
            library = self._compile(Path(self._scratch.name, LIBRARY.name))
            if version == "editable":
                in_checkout = Path(self.root, LIBRARY)
                in_checkout.unlink(missing_ok=True)  # Overwriting would crash a job that uses it.
                shutil.copy(library, in_checkout)
            else:
                build_data["force_include"][str(library)] = str(LIBRARY)
                build_data.update(pure_python=False, infer_tag=True)
        except (OSError, ValueError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"autonvtx's recorder will run in pure Python: {error}")

    def _compile(self, output: Path) -> Path:
        compiler = shlex.split(os.environ.get("CC") or "cc")
        headers = {f"-I{sysconfig.get_path(name)}" for name in ("include", "platinclude")}
        command = [*compiler, "-O2", "-shared", "-fPIC", *headers, str(SOURCE), "-o", str(output)]
        subprocess.run(command, cwd=self.root, check=True)
        return output.resolve(strict=True)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
