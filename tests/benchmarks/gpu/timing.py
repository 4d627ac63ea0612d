"""Measure the time, the memory and the kernels of a comparison's sides on a GPU."""

import gc
import re
import time
from contextlib import nullcontext

import torch
from torch.autograd import DeviceType
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile

from tests.benchmarks.gpu.cases import GRAPH_PEER

REPEAT_BELOW_SECONDS = 2
KERNELS_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
MATRIX_PRODUCT_KERNEL = re.compile("gemm|gemv|nvjet|splitKreduce")


def measure_call(load_function):
    """Return the seconds, and the peak GiB above the start. A short call is timed twice, and the best counts."""
    durations = []
    while len(durations) < 2 and sum(durations) < REPEAT_BELOW_SECONDS:
        function = load_function()
        gc.collect()
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        start = time.perf_counter()
        function()
        torch.cuda.synchronize()
        durations.append(time.perf_counter() - start)
    return min(durations), (torch.cuda.max_memory_allocated() - initial_bytes) / 2**30


def time_comparison(comparison):
    """Return a row's fields. A peer whose shapes vary avoids cuDNN's attention, which plans each new shape."""
    seconds, gibibytes = measure_call(lambda: comparison.run_kit)
    row = {"kit s": seconds, "kit GiB": gibibytes}
    for peer_name, load_peer in comparison.peer_factories.items():
        uses_default_kernels = peer_name == GRAPH_PEER or peer_name.startswith("`kit`")
        with nullcontext() if uses_default_kernels else sdpa_kernel(KERNELS_WITHOUT_CUDNN):
            peer_seconds, peer_gibibytes = measure_call(load_peer)
        if peer_name == GRAPH_PEER:
            row["graph ratio"] = peer_seconds / seconds
        else:
            row |= {"peer": peer_name, "peer s": peer_seconds, "peer GiB": peer_gibibytes}
    return row | {"ratio": row["peer s"] / seconds}


def profile_kernels(function, seconds, peer_seconds):
    """Return the shares of an unprofiled call's `seconds` that all kernels and the matrix products take."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        function()
        torch.cuda.synchronize()
    events = profiler.profiler.kineto_results.events()  # `profiler.events()` would first build a tree of them
    kernels = [(event.name(), event.duration_ns() / 1e9) for event in events if event.device_type() == DeviceType.CUDA]
    linear_seconds = sum(duration for name, duration in kernels if MATRIX_PRODUCT_KERNEL.search(name))
    return {
        "busy %": 100 * sum(duration for _, duration in kernels) / seconds,
        "linear %": 100 * linear_seconds / seconds,
        "limit": peer_seconds / linear_seconds,
    }
