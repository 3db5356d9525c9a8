"""The temporary files that a provider removes only as its session is freed."""

import contextlib
import os
import sys

from safeort._model.providers import TRAITS

_PATTERNS = [
    row.leftovers for row in TRAITS.values() if row.system == sys.platform and row.leftovers
]
_DARWIN_USER_TEMP_DIR = 65537  # for confstr. Apple's libraries may use it whatever TMPDIR says


def remove(pid: int, variables: dict[str, str]) -> None:
    """Remove those of a worker that has ended. `variables` were its environment."""
    for pattern in _PATTERNS:
        import shutil  # these imports are late because only macOS has a pattern
        from pathlib import Path

        folders = [variables.get("TMPDIR")]
        if sys.platform == "darwin":
            with contextlib.suppress(OSError):
                folders.append(os.confstr(_DARWIN_USER_TEMP_DIR))
        for folder in filter(None, folders):
            with contextlib.suppress(OSError):
                for path in Path(folder).glob(pattern.format(pid=pid)):
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
