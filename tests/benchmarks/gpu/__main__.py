"""Time kit beside plain transformers on a GPU: `make bench-gpu`, or `make bench-gpu ONLY="patch steer"`.

Nothing is downloaded. Each case is first run in float32 on two layers, where every side must give the same result.
It is then timed in bfloat16 at full size, where rounding makes random weights give different texts.
"""

import argparse
import os
import sys
import tempfile

import torch
import transformers

from scripts.speed_results import record_row, render_table
from tests.benchmarks.generation import ROW_COUNTS, compare_edited_generation
from tests.benchmarks.gpu import cases, timing
from tests.benchmarks.gpu.models import LLAMA, PYTHIA, build_model

GENERATION_SIZES = [(row_count, token_count) for token_count in (100, 1000) for row_count in ROW_COUNTS]
# At 1,000 tokens, 192 rows need a cache of 100 GB, and each further size adds most of a minute.
LLAMA_SIZES = [*GENERATION_SIZES[:4], (8, 1000)]
# By name: the builder, the target ratio, the size that is checked, and the sizes that are timed on each model.
CASES = {
    "generate": (cases.build_generation, 2, (8, 24), {LLAMA: LLAMA_SIZES, PYTHIA: GENERATION_SIZES}),
    "add": (compare_edited_generation, 1 / 1.2, (8, 24), {LLAMA: [(8, 200)], PYTHIA: [(8, 200)]}),
    "patch": (cases.build_patching, 2, (4, 9), {LLAMA: [(100, 63)]}),
    "steer": (cases.build_steering, 2, (300, 20, 0.0), {PYTHIA: [(10_000, 200, 1.0)]}),
    "read": (cases.build_reading, 2, (64,), {LLAMA: [(10_000,)]}),
    "score": (cases.build_scoring, 2, (2,), {LLAMA: [(100,)]}),
    "train": (cases.build_training, 2, (16,), {LLAMA: [(256,)]}),
}


def check_comparison(comparison):
    actual = comparison.run_kit()
    for load_peer in comparison.peer_factories.values():
        comparison.check_results(actual, load_peer()())


def build_comparisons(names, device, check_only):
    """Check each model's cases, and then yield their keys, their first fields and their comparisons at full size."""
    check_sizes = {"num_hidden_layers": 2} | ({"hidden_size": 256, "intermediate_size": 256} if device == "cpu" else {})
    for model_name in (PYTHIA, LLAMA):
        if not (selected := {name: CASES[name] for name in names if model_name in CASES[name][-1]}):
            continue
        lm = build_model(model_name, device, torch.float32, **check_sizes)
        for name, (build_comparison, _, check_size, _) in selected.items():
            check_comparison(build_comparison(lm, *check_size))
            print(f"{name}, {model_name}: every side gives the same result")
        if check_only:
            continue
        lm = build_model(model_name, device, torch.bfloat16)
        lm.generate("Hello", 2)  # runs the self-check
        for name, (build_comparison, target_ratio, _, sizes) in selected.items():
            for size in sizes[model_name]:
                comparison = build_comparison(lm, *size)
                fields = {"work": comparison.description, "model": model_name, "target": target_ratio}
                yield f"gpu/{name}/{model_name}/{'x'.join(map(str, size[:2]))}", fields, comparison


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of: {', '.join(CASES)}")
    parser.add_argument("--check-only", action="store_true", help="compare results and time nothing; needs no GPU")
    parser.add_argument("--record", metavar="COMMIT", help="store the rows in docs/results/speed.json, as of COMMIT")
    options = parser.parse_args()
    if unknown := set(options.names) - CASES.keys():
        parser.error(f"unknown case {min(unknown)!r}; choose from {', '.join(CASES)}")
    if not (torch.cuda.is_available() or options.check_only):
        parser.error("torch finds no GPU; only --check-only runs without one")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    device_name = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    print(environment := f"{device_name}, torch {torch.__version__}, transformers {transformers.__version__}")
    rows, missed_comparisons = {}, {}

    def update_row(key, fields):
        rows[key] = rows.get(key, {"environment": environment}) | fields
        print(render_table("gpu", {key: rows[key]}).splitlines()[-1])
        if options.record:
            record_row(key, rows[key], f"bench-gpu ONLY={key.split('/')[1]}", options.record)

    for key, fields, comparison in build_comparisons(options.names or CASES, device, options.check_only):
        update_row(key, fields | timing.time_comparison(comparison))
        if rows[key]["ratio"] < rows[key]["target"]:
            missed_comparisons[key] = comparison
    for key, comparison in missed_comparisons.items():  # last, since the profiler slows later launches
        update_row(key, timing.profile_kernels(comparison.run_kit, rows[key]["kit s"], rows[key]["peer s"]))
    if rows:
        print(f"\n{render_table('gpu', rows)}")


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ |= {"KIT_CACHE": cache_directory, "TQDM_DISABLE": "1"}
        main()
