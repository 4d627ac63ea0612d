"""The checkout that the scripts work in."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[1]
RESULTS_DIRECTORY = ROOT / "docs/results"


def run_git(*arguments: str | Path) -> str:
    """Return the output of a git command in the checkout."""
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).strip()
