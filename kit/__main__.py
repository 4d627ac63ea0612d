"""The entry point of `python -m kit`, for environments where the `kit` command is not on the PATH."""

from kit.batch.cli import main

main(prog_name="kit")
