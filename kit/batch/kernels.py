"""Start a kernel, and execute a notebook's cells in it.

This uses nbclient and not papermill, which changes the types of parameters, ignores `sys.exit()`, and overwrites the
notebook in place.
"""

import os
import re
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import Popen
from typing import Any

import nbformat
from jupyter_client import AsyncKernelManager, kernelspec
from nbclient import NotebookClient
from nbclient.exceptions import DeadKernelError
from tqdm import tqdm

from kit import credentials, store
from kit.batch import audit, directories, notebooks, snapshots, workspaces

_AUTOSAVE_INTERVAL_SECONDS = 30
# A quoted name of a file that native code reads, which causes no audit event.
_NATIVE_FILE_LITERAL = re.compile(
    r"""["']([^"'\n]+\.(?:parquet|feather|arrow|orc|h5|hdf5|safetensors|sqlite3?|db))["']"""
)
_MAX_TMPDIR_BYTES = 70  # a socket's whole path is limited to 103 bytes on macOS, and to 107 on Linux


class Kernel:
    """A handle on the kernel of one run, which always uses this interpreter, whatever is registered as `python3`."""

    environment: dict[str, str] | None = None  # by default, that of this process
    parameter_strings: Sequence[str] = ()  # the paths among them are recorded as inputs
    accesses: audit.Accesses  # set when the kernel has exited
    _process: Popen[bytes] | None = None
    _is_killed = False

    def __init__(self, workspace: workspaces.Workspace | None = None) -> None:
        self.workspace = workspace or workspaces.Workspace("", snapshots.build_manifest())

    def kill(self) -> None:
        """Kill the kernel, from any thread. If it has not started yet, it is killed when it does."""
        self._is_killed = True
        if self._process is not None:
            self._process.kill()

    def execute_cells(self, document: nbformat.NotebookNode, run_directory: Path) -> str | None:
        """Execute `document` into notebook.ipynb. Return the error that stopped it, or None if every cell ran."""
        is_tmpdir_long = os.name == "posix" and len(os.fsencode(tempfile.gettempdir())) > _MAX_TMPDIR_BYTES
        with tempfile.TemporaryDirectory(prefix="kit-", dir="/tmp" if is_tmpdir_long else None) as socket_directory:
            client = _Client(
                document,
                kernel_name="python3",
                kernel_manager_class=self._create_manager_class(run_directory, socket_directory),
                allow_errors=True,  # `run_cells` stops at the first one
                raise_on_iopub_timeout=True,
                record_timing=False,
            )
            client.path = run_directory / "notebook.ipynb"
            client.key_variable = directories.read_record(run_directory)["parameters"].get("key_variable")
            code = "\n".join(
                cell.source
                for cell in document.cells
                if cell.cell_type == "code" and "parameters" not in cell.metadata.get("tags", [])
            )
            input_strings = [*self.parameter_strings, *_NATIVE_FILE_LITERAL.findall(code)]
            arguments = (str(run_directory.resolve()), input_strings, client.key_variable, tuple(self.workspace))
            client.save_document()  # at once, since the source may have been the notebook.ipynb that this run replaces
            try:
                return client.run_cells(f"__import__({audit.__name__!r}).batch.audit.AccessLogger{arguments!r}")
            except DeadKernelError:
                return "The kernel died, probably out of memory"
            finally:
                self.accesses = audit.read_accesses(run_directory)
                client.save_document()
                if root := self.workspace.root:  # a local model is recorded under the path that it was loaded from
                    record_path = run_directory / "run.json"
                    store.write_text(record_path, record_path.read_text(encoding="utf-8").replace(root, ""))

    def _create_manager_class(self, run_directory: Path, socket_directory: str) -> type[AsyncKernelManager]:
        """Return a kernel manager class that is bound to this handle, since nbclient creates the instance itself."""
        kernel = self
        environment = {
            **(self.environment or os.environ),
            "TQDM_DISABLE": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            store.RUN_DIRECTORY_VARIABLE: str(run_directory.resolve()),
        }

        class BoundKernelManager(AsyncKernelManager):
            async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
                self.kernel_spec_manager = kernelspec.KernelSpecManager(kernel_dirs=[])
                if os.name == "posix":  # a private socket file, since other users could connect to a TCP port
                    self.transport = "ipc"
                    self.ip = os.path.join(socket_directory, "kernel")
                await super().start_kernel(**options | {"env": environment, "cwd": kernel.workspace.get_cwd()})
                kernel._process = getattr(self.provisioner, "process", None)
                if kernel._is_killed:
                    kernel.kill()

            async def shutdown_kernel(self, now: bool = False, restart: bool = False) -> None:  # type: ignore[override]
                if not now:  # the base class sends an interrupt first, which an idle kernel may log as an error
                    await self.request_shutdown()
                    await self.finish_shutdown()
                await super().shutdown_kernel(True, restart)

        return BoundKernelManager


class _Client(NotebookClient):
    """Saves the notebook atomically and without credentials, before each cell and periodically during a long one."""

    path: Path
    key_variable: object
    _save_time = 0.0
    _reply: store.JSONObject

    def run_cells(self, setup_code: str) -> str | None:
        """Execute `setup_code` invisibly and then each cell. Return the first error, or None."""
        self.on_cell_executed = lambda execute_reply, **_: setattr(self, "_reply", execute_reply["content"])
        with self.setup_kernel():
            assert self.kc is not None
            self._reply = self._wait_for_content(self.kc.execute(setup_code, silent=True))
            self.nb.metadata.language_info = self._wait_for_content(self.kc.kernel_info())["language_info"]
            if error := _describe_error([self._reply]):
                return error
            is_visible = sys.stderr.isatty() and threading.current_thread() is threading.main_thread()
            for index, cell in enumerate(tqdm(self.nb.cells, "Executing", unit="cell", disable=not is_visible)):
                if cell.cell_type == "code":
                    self.save_document()
                    self.execute_cell(cell, index)
                    if error := _describe_error([*cell.outputs, self._reply]):
                        return str(credentials.redact_strings(error, self.key_variable))
            self.set_widgets_metadata()
        return None

    def process_message(self, *arguments: Any, **options: Any) -> nbformat.NotebookNode | None:
        output = super().process_message(*arguments, **options)
        if time.monotonic() - self._save_time > _AUTOSAVE_INTERVAL_SECONDS:
            with suppress(OSError):  # the save before the next cell reports it
                self.save_document()
        return output

    def save_document(self) -> None:
        self._save_time = time.monotonic()
        document = nbformat.from_dict(credentials.redact_strings(self.nb, self.key_variable))
        store.write_text(self.path, nbformat.writes(document) + "\n")

    def _wait_for_content(self, message_id: str) -> store.JSONObject:
        reply = self.wait_for_reply(message_id)
        assert reply is not None
        return dict(reply["content"])


def prepare_document(source: bytes, overrides: store.JSONObject) -> nbformat.NotebookNode:
    """Parse a notebook, discard the results of any earlier execution, and inject `overrides`."""
    document = nbformat.v4.upgrade(nbformat.reads(source.decode("utf-8"), as_version=4))
    document.cells = [
        cell for cell in document.cells if "papermill-error-cell-tag" not in cell.metadata.get("tags", [])
    ]
    for node in (document, *document.cells):
        node.metadata.pop("papermill", None)
        node.metadata.pop("widgets", None)
        if node.get("cell_type") == "code":
            node.update(outputs=[], execution_count=None)
    _inject_parameters(document, overrides)
    return document


def _inject_parameters(document: nbformat.NotebookNode, values: store.JSONObject) -> None:
    """Assign `values` in the notebook's injected cell, which is added after the parameters cell if it is missing."""
    indices = {
        tag: index for index, cell in [*enumerate(document.cells)][::-1] for tag in cell.metadata.get("tags", [])
    }
    source = "".join(["# Parameters\n", *(f"{name} = {value!r}\n" for name, value in values.items())])
    if notebooks.INJECTED_TAG in indices:
        document.cells[indices[notebooks.INJECTED_TAG]].source = source
    elif values:
        cell = nbformat.v4.new_code_cell(source, metadata={"tags": [notebooks.INJECTED_TAG]})
        document.cells.insert(indices["parameters"] + 1, cell)


def _describe_error(messages: list[store.JSONObject]) -> str | None:
    """Describe the first error in a cell's outputs and reply. That of an unknown magic is only in the reply."""
    for message in messages:
        is_exit = any(payload.get("source") == "ask_exit" for payload in message.get("payload", []))
        if is_exit or message.get("ename") == "SystemExit":
            return f"SystemExit: a cell called exit({message.get('evalue', '')}), so the later code did not run"
        if "ename" in message:
            return f"{message['ename']}: {' '.join(message['evalue'].split())}"
    return None
