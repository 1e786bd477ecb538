"""Runs programs with every op that has a native form in a kernel, whether or not that pays."""

import contextlib
import ctypes
import math
import mmap
import threading
from unittest import mock

import jax
import numpy as np
from jaxlib.mlir import ir

from egraph_xla.ir.dtypes import DTYPES
from egraph_xla.lowering.function import write_module
from egraph_xla.lowering.native import calls, epilogues, kernel, machine, mapping, products, schedule, splitting
from egraph_xla.lowering.native.kernel import write_kernel
from egraph_xla.lowering.native.preparing import prepared
from egraph_xla.lowering.runtime import Executable, to_device
from egraph_xla.lowering.simplifier_probe import xla_merges
from egraph_xla.ops.kernels import Forms
from egraph_xla.readers.function import read_function
from egraph_xla.readers.program import load
from egraph_xla.search.merges import with_merges_of_xla
from egraph_xla.system import cache
from egraph_xla.transforms.kernels import Regions
from egraph_xla.transforms.masks import with_masks_as_selects
from egraph_xla.transforms.outlining import with_kernels

PROCESSORS = [machine.Processor(16, 16), machine.Processor(32, 16), machine.Processor(64, 32)]
_OLDER_X86 = {16: ("x86-64-v2", ""), 32: ("x86-64-v3", "")}


@contextlib.contextmanager
def on(processor):
    """Kernels are tiled for it. On a newer x86 they also keep to its instructions."""
    triple, *names = machine.host()
    if triple.startswith("x86") and processor.vector_bytes < machine.processor().vector_bytes:
        names = _OLDER_X86[processor.vector_bytes]
    calls.name_for.cache_clear()
    with mock.patch.multiple(machine, processor=lambda: processor, host=lambda: (triple, *names)):
        yield
    calls.name_for.cache_clear()


@contextlib.contextmanager
def in_tiny_parts():
    """However small a program is, it takes the ways of a large one: threads, blocks, panels and shared code."""
    with (
        mock.patch.multiple(splitting, _PART=6, _FEWEST_POINTS=0, _STREAMS=3),
        mock.patch.multiple(products, _TO_PACK=1, _TO_TRANSPOSE=1, _FIRST_CACHE=0, _LONG_VECTOR=1),
        mock.patch.object(epilogues, "_FEWEST_RESULTS", 1),
        mock.patch.multiple(mapping, _LEAST_WORK=1, _MOST_REPEATED=9),
        mock.patch.multiple(schedule, _BEYOND_THE_CACHE=0, _LARGE_ARRAY=8),
        mock.patch.object(kernel, "_SMALLEST_ROUTINE", 0),
    ):
        yield


def graph_of(source):
    program = load(source)
    with program.module.context, ir.Location.unknown():
        return read_function(program)[0]


def outlined(graph):
    regions = Regions(graph, math.inf)
    groups = regions.groups()
    return with_kernels(graph, groups, regions.is_copied, regions.forms(at for own in groups for at in own))


def forced(source, as_under_jit=False):
    """The text of a module that calls its kernels, and those. They take each op as written, unless `as_under_jit`."""
    program = load(source)
    with program.module.context, ir.Location.unknown():
        graph, origins = read_function(program)
        graph = with_merges_of_xla(with_masks_as_selects(graph), graph, xla_merges) if as_under_jit else graph
        module = write_module(outlined(graph), origins, program.entry, program.module, "cpu")
        return str(calls.with_calls(module)), calls.kernels_in(module)


def compiled(text, processor, as_under_jit=False):
    with on(processor):
        module, kernels = forced(text, as_under_jit)
        return Executable(module, jax.devices("cpu")[0], kernels=kernels)


def run(source, *args):
    """Through XLA. Each module is compiled for one of the vector widths, and every other one is cut into parts."""
    text = source if isinstance(source, str) else source.as_text()
    with in_tiny_parts() if len(text) % 2 else contextlib.nullcontext():
        executable = compiled(text, PROCESSORS[len(text) % len(PROCESSORS)])
    return executable.results(to_device([np.asarray(own) for own in args], jax.devices("cpu")[0]))


def beside_a_guard_page(size, is_at_the_end):
    """Bytes that start or end where any access kills the process."""
    pages = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    whole = np.frombuffer(mmap.mmap(-1, pages + 2 * mmap.PAGESIZE), np.uint8)
    whole[:] = 0xA5
    for guard in (0, mmap.PAGESIZE + pages):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(whole.ctypes.data + guard), mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (pages - size) * is_at_the_end
    return whole.ctypes.data + start, whole[start : start + size]


class Pool:
    """What a kernel asks of XLA's FFI, with threads of Python."""

    def __init__(self, threads):
        self.tasks, function = [], ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.POINTER(ctypes.c_uint64))

        def schedule(arguments):
            task = ctypes.CFUNCTYPE(None, ctypes.c_uint64)(arguments[3])
            self.tasks.append(threading.Thread(target=task, args=[arguments[4]]))
            self.tasks[-1].start()

        def count(arguments):
            ctypes.c_int64.from_address(arguments[3]).value = threads

        self._functions, self.api = [function(schedule), function(count)], np.zeros(19, np.uint64)
        self.api[17:] = [ctypes.cast(own, ctypes.c_void_p).value for own in self._functions]


class Guarded:
    """A graph as one kernel, called without XLA. Each argument, result and temporary has pages of its own."""

    def __init__(self, graph, processor, forms=None, spare=()):
        self.graph, self.prepared, self.temporaries = graph, prepared(graph, processor), []

        def place(buffers):
            for buffer in (own for own in buffers if not own.address):
                position = len(graph.results) + 1 + len(self.temporaries)
                buffer.address = f"call ptr @data(ptr %results, i64 {position})"
                self.temporaries.append(buffer.size)
            return 0

        with mock.patch("egraph_xla.lowering.native.builder.place_temporaries", place):
            self.source = write_kernel(graph, forms or Forms(), processor, spare)
        with on(processor):
            address = machine.linked(cache.digest(self.source.ir), self.source.ir)
        self.entry = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(address)

    def __call__(self, arrays, is_at_the_end=True, threads=3):
        # The blocks of a mapped loop would share these temporaries.
        self.pool = Pool(1 if any(node.op == "Kernel" for node in self.prepared.nodes) else threads)
        types = [self.graph.nodes[result].type for result in self.graph.results]
        arguments = [beside_a_guard_page(own.nbytes, is_at_the_end) for own in arrays]
        results = [
            beside_a_guard_page(size, is_at_the_end) for size in (*(own.nbytes for own in types), 0, *self.temporaries)
        ]
        for (_, memory), array in zip(arguments, arrays, strict=True):
            memory[:] = np.frombuffer(array.tobytes(), np.uint8)
        for result, argument in self.source.aliases:
            results[result][1][:] = arguments[argument][1]
        buffers = [np.array([[0, 0, 0, address] for address, _ in own], np.uint64) for own in (arguments, results)]
        lists = [own.ctypes.data + 32 * np.arange(len(own), dtype=np.uint64) for own in buffers]
        frame = np.zeros(15, np.uint64)
        frame[[2, 9, 14]] = [own.ctypes.data for own in (self.pool.api, *lists)]
        assert self.entry(frame.ctypes.data) is None
        for task in self.pool.tasks:
            task.join()
        assert all(memory.tobytes() == own.tobytes() for (_, memory), own in zip(arguments, arrays, strict=True))
        return [
            memory.copy().view(DTYPES[own.dtype].numpy).reshape(own.shape)
            for (_, memory), own in zip(results, types, strict=False)
        ]
