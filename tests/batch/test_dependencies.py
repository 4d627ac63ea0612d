import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest

import kit
from kit import hashing
from kit.batch import cluster, dependencies, inputs, jobs

SAVE_VALUE = "import json, os\njson.dump({'value': value}, open(os.environ['KIT_RUN_DIR'] + '/metrics.json', 'w'))"
REFERENCE = Path("hub/models--example--tiny/refs/main")


@pytest.fixture(autouse=True)
def hub_commits(monkeypatch):
    """The commit that the hub reports for each URL. Any other request fails, as it does without a network."""
    commits = {}
    monkeypatch.setattr(
        huggingface_hub, "get_hf_file_metadata", lambda url, timeout: SimpleNamespace(commit_hash=commits[url])
    )
    return commits


def run_sweep(seeds=(0,)):
    return kit.sweep("study", {"seed": list(seeds)}, "out", workers=1)


@pytest.mark.slow
def test_sweep_repeats_run_exactly_when_dependency_changes(write_notebook, monkeypatch, hub_commits):
    source = """
import helpers, huggingface_hub, kit.provenance
huggingface_hub.try_to_load_from_cache("example/tiny", "config.json", cache_dir="hub")
value = helpers.FACTOR * int(open("unnamed.txt").read())
"""
    record_model = """
kit.provenance.record_input("models", "local", {"revision": ""})
kit.Run("study").metrics(value=value)
"""
    write_notebook("seed = 0", source, record_model)
    contents = {"helpers.py": "FACTOR = 2", "unnamed.txt": "3", REFERENCE: "a" * 40, "local/weights.bin": "1"}
    for name, content in contents.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)
    first = run_sweep()
    assert first.value.tolist() == [6]
    records = {"run": json.loads(Path("out", first.run[0], "run.json").read_text())}
    assert dependencies.list_current_runs(records) == ["run"]

    for name, content in contents.items():
        Path(name).write_text(content + "0")
        assert dependencies.list_current_runs(records) == [], name
        Path(name).write_text(content)
    for target, name in [(hashing.hash_package, "__wrapped__"), (dependencies.metadata, "version")]:
        with monkeypatch.context() as patch:
            patch.setattr(target, name, lambda *arguments: "upgraded")
            assert dependencies.list_current_runs(records) == [], name
    with monkeypatch.context() as patch:
        patch.setenv("KIT_DATA", "elsewhere")
        assert dependencies.list_current_runs(records) == []
    hub_commits[huggingface_hub.hf_hub_url("example/tiny", "config.json")] = "b" * 40
    assert dependencies.list_current_runs(records) == []
    hub_commits.clear()

    Path("helpers.py").write_text("FACTOR = 50")
    assert run_sweep().value.tolist() == [150]
    Path("helpers.py").write_text(contents["helpers.py"])
    assert run_sweep().equals(first)
    assert len(list(Path("out/runs").iterdir())) == 2


@pytest.mark.slow
def test_sweep_stops_if_input_is_edited_and_restored_during_run(write_notebook):
    source = "import os\nos.system(f'echo 9 > {data}')\nvalue = int(open(data).read())\nos.system(f'echo 4 > {data}')"
    write_notebook("seed = 0\ndata = 'table.txt'", source, SAVE_VALUE)
    Path("table.txt").write_text("4\n")
    with pytest.raises(RuntimeError, match=r"table\.txt changed during the sweep"):
        run_sweep([0, 1])
    assert kit.load_sweep("out").status.tolist() == ["waiting", "waiting"]


def test_staging_rejects_input_that_changed_since_planning(tmp_path):
    (tmp_path / "table.txt").write_text("4")
    job = jobs.Job("study", b"", {}, {}, None, True, sources=[inputs.Input(str(tmp_path / "table.txt"))], files={})
    (tmp_path / "table.txt").touch()
    assert list(job.with_staged_inputs().files.values()) == [b"4"]
    (tmp_path / "table.txt").write_text("55")
    with pytest.raises(inputs.InputChangedError):
        job.with_staged_inputs()


def test_check_consistent_rejects_runs_with_different_versions_of_module():
    records = [{"dependencies": {"files": {"helpers.py": content_hash}}} for content_hash in "aab"]
    dependencies.check_consistent(records[:2])
    with pytest.raises(inputs.InputChangedError, match=r"helpers\.py"):
        dependencies.check_consistent(records)


def test_input_follows_symbolic_links_but_not_cycles(tmp_path):
    for name in ("texts", "elsewhere"):
        (tmp_path / name).mkdir()
    (tmp_path / "elsewhere" / "story.txt").write_text("one")
    (tmp_path / "texts" / "linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere" / "back").symlink_to(tmp_path / "texts")
    (tmp_path / "texts" / "parent").symlink_to(tmp_path)
    source = inputs.Input(str(tmp_path / "texts"))
    assert list(inputs.list_files(source.path)) == ["linked/story.txt"]
    (tmp_path / "elsewhere" / "story.txt").write_text("three")
    assert source.has_changed()


@pytest.mark.slow
def test_sweep_keeps_and_repeats_run_without_dependencies_and_retries_cancelled_task(write_notebook, monkeypatch):
    submit_job = cluster.Dispatcher._submit_job

    def cancel_first_attempt(dispatcher, run_key, address, host_workers):
        submit_job(dispatcher, run_key, address, host_workers)
        if dispatcher._attempt_counts[run_key] == 1:
            dispatcher._running[address].future.cancel()

    monkeypatch.setattr(cluster.Dispatcher, "_submit_job", cancel_first_attempt)
    write_notebook("seed = 0", "value = 8", SAVE_VALUE)
    key = hashing.compute_hash([hashing.compute_hash(["seed = 0", "value = 8", SAVE_VALUE]), {"seed": 0}, []])
    shutil.copytree(Path(__file__).parent / "sweep_format_1" / "runs" / "0a1b", f"out/runs/{key}")
    Path("out/sweep.json").write_text(json.dumps({"format": 1, "notebook": "study", "runs": {key: {"seed": 0}}}))
    table = run_sweep()
    assert (table.run[0], table.value[0]) == (f"runs/{key}-2", 8)
    assert json.loads(Path("out/runs", key, "metrics.json").read_text())["r2"] == 0.5
