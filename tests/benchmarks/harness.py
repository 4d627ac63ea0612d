"""Define a comparison between kit and its peers, and measure the time, memory and arithmetic of each side."""

import ctypes
import functools
import gc
import sys
import threading
import time
import timeit
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest import mock

import psutil
import torch
from torch.nn import functional as F

import kit

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PYTHIA = "EleutherAI/pythia-70m"
MEMORY_POLL_SECONDS = 0.02


@dataclass
class Comparison:
    """One workload, implemented with kit and with each peer."""

    description: str
    run_kit: Callable
    peer_factories: dict[str, Callable]  # by name; a factory loads the peer, untimed, and returns the function to time
    check_results: Callable  # takes kit's result and a peer's, and raises AssertionError if they differ
    repeat_count: int = 1


@dataclass
class Case:
    """A benchmark that can be selected on the command line."""

    build_comparison: Callable  # (model_name, large) -> Comparison
    target_ratio: float  # the peer's time divided by kit's
    model_names: tuple = (SMOL, "gpt2")  # (None,) if the case runs no model
    sizes: tuple = ("small", "large")


@dataclass
class Measurement:
    seconds: float = float("inf")
    peak_megabytes: float = 0.0  # above the usage before the call
    linear_seconds: float = 0.0  # in the model's linear layers; each gradient counts as another forward call
    limit_seconds: float = 0.0  # for the same calls at the machine's peak arithmetic rate or memory bandwidth
    result: object = None


@functools.lru_cache(maxsize=1)
def load_cpu_model(model_name):
    lm = kit.load(model_name, device="cpu")
    lm.generate("Hello", 2)  # runs the self-check, and pages in the weights, which the first side would pay for
    return lm


def create_peer_factory(function, *args, **kwargs):
    """Return the factory of a peer that has nothing to load."""
    return lambda: functools.partial(function, *args, **kwargs)


def measure_functions(functions, repeat_count):
    """Return a Measurement of each function, with its minimum time over `repeat_count` calls.

    Calls are interleaved, so that all functions see the same system load. Memory is measured on each function's
    first call, and linear layers on the first call of `functions[0]`.
    """
    measurements = [Measurement() for _ in functions]
    for repeat_index in range(repeat_count):
        for function, measurement in zip(functions, measurements, strict=True):
            with ExitStack() as stack:
                if repeat_index == 0:
                    stack.enter_context(track_peak_memory(measurement))
                    if measurement is measurements[0]:
                        stack.enter_context(profile_linear_layers(measurement))
                start = time.perf_counter()
                measurement.result = function()
                measurement.seconds = min(measurement.seconds, time.perf_counter() - start)
    return measurements


@contextmanager
def track_peak_memory(measurement):
    """Poll the process's private resident memory, and store its peak increase in `measurement`."""
    gc.collect()
    if sys.platform == "linux":  # otherwise the call reuses freed heap pages, and its usage is underestimated
        ctypes.CDLL(None).malloc_trim(0)
    process = psutil.Process()
    stop_event = threading.Event()

    def get_private_megabytes():
        memory_info = process.memory_info()
        return (memory_info.rss - getattr(memory_info, "shared", 0)) / 1e6

    def poll_memory(initial_megabytes):
        is_stopped = False
        while not is_stopped:
            is_stopped = stop_event.wait(MEMORY_POLL_SECONDS)
            measurement.peak_megabytes = max(measurement.peak_megabytes, get_private_megabytes() - initial_megabytes)

    thread = threading.Thread(target=poll_memory, args=[get_private_megabytes()])
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


@contextmanager
def profile_linear_layers(measurement):
    """Add each linear layer's time, and its least possible time, to `measurement`.

    The functions are patched, since a module hook would turn kit's optimisations off.
    """
    peak_flops, peak_bandwidth = measure_peak_flops(), measure_peak_bandwidth()

    def run_product(function, input_index, *args, **kwargs):
        inputs, weight = args[input_index : input_index + 2]
        matmul_count = 1
        if torch.is_grad_enabled():  # each gradient takes one more matmul of the same size
            matmul_count += inputs.requires_grad + weight.requires_grad
        flop_count = 2 * inputs.shape[:-1].numel() * weight.numel()
        measurement.limit_seconds += matmul_count * max(flop_count / peak_flops, weight.nbytes / peak_bandwidth)
        start = time.perf_counter()
        output = function(*args, **kwargs)
        measurement.linear_seconds += matmul_count * (time.perf_counter() - start)
        return output

    with (
        mock.patch.object(F, "linear", functools.partial(run_product, F.linear, 0)),
        mock.patch.object(torch, "addmm", functools.partial(run_product, torch.addmm, 1)),  # GPT-2's layers
    ):
        yield


@functools.cache
def measure_peak_flops():
    """Return the machine's float32 operations per second on large square matrices."""
    size = 2048
    matrix = torch.randn(size, size)
    return 2 * size**3 / min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=8))


@functools.cache
def measure_peak_bandwidth():
    """Return the bytes per second at which the machine reads a tensor that is far larger than its caches."""
    values = torch.ones(2**27)
    return values.nbytes / min(timeit.repeat(values.sum, number=1, repeat=8))
