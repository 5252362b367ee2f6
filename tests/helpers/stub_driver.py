"""A driver library with two GPUs that run nothing, beneath the real numba-cuda and cuda-core.

Device pointers are made up. Each stream has a vector clock, so the driver can tell whether one
piece of work is certain to finish before another starts. It keeps to the documented rules of the
context stack and of stream capture. Install it before numba.cuda is imported.
"""

import ctypes
import functools
import inspect
import itertools
import operator
import re
import tempfile
import threading
import traceback
from collections import Counter, defaultdict
from ctypes import c_char_p, c_int, c_uint64, c_void_p
from pathlib import Path
from typing import NamedTuple

from offline import run_program

GPU_BYTES = 2**48  # of each device's addresses
FIRST_ADDRESS = 2**40  # of its allocations, and far above any index
RELAXED = 2  # the mode of capture in which a thread may allocate and wait
INVALID_VALUE, OUT_OF_MEMORY, NO_CONTEXT = 1, 2, 201
NOT_READY, UNSUPPORTED, NOT_IN_CAPTURE = 600, 801, 900
ATTRIBUTES = {75: 9, 76: 0}  # the compute capability
POINTERS = {"tables": 3, "gather": 2, "total": 2, "unfold": 3, "stencil": 4}  # others have five


class Work(NamedTuple):
    kind: str
    stream: int
    clock: Counter
    arguments: tuple  # a kernel's pointers, or a copy's device address, size and host address
    gpu: int
    name: str = ""  # of a kernel

    def follows(self, other):
        return self is not other and self.clock >= other.clock


class Graph:
    def __init__(self, handle):
        self.handle = handle
        self.work, self.user_objects = [], []
        self.owners = 1  # itself and its executables


class Refusal(Exception):
    """Carries the status that an entry point returns."""


def give(address, value, kind=c_uint64):
    kind.from_address(address).value = value


def small(word):
    """The upper half of a 32-bit argument is undefined."""
    return word % 2**32


class StubDriver:
    """Its entry points have the driver's names, and take every argument as a 64-bit word."""

    def __init__(self):
        self.allocations, self.pinned, self.capacity = {}, {}, GPU_BYTES
        self.work, self.host_waits, self.finished = [], [], Counter()
        self.clocks, self.events, self.capturing = defaultdict(Counter), {}, set()
        self._handles, self._addresses = itertools.count(100), itertools.count(FIRST_ADDRESS, 2**30)
        self._thread, self._kernels, self._entries = threading.local(), {}, {}
        self._graph = Graph(next(self._handles))  # that the streams in `capturing` add to
        self._graphs, self._user_objects = {}, {}

    def install(self, init_status=0):
        """Keep the result: the library calls into it."""
        with tempfile.TemporaryDirectory() as folder:
            source, path = Path(__file__).with_suffix(".c"), Path(folder, "libcuda.so.1")
            run_program("gcc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", source, "-o", path)
            self._library = ctypes.CDLL(str(path))  # whoever opens that name now gets this
        c_int.in_dll(self._library, "init_status").value = init_status
        self._look_up = ctypes.CFUNCTYPE(c_void_p, c_char_p)(self._entry)
        c_void_p.in_dll(self._library, "look_up").value = ctypes.cast(self._look_up, c_void_p).value
        return self

    def _entry(self, name):
        name = name.decode()
        if name in ("cuInit", "cuDriverGetVersion"):
            return ctypes.cast(self._library[name], c_void_p).value
        method = getattr(self, name, None)

        def enter(*arguments):
            try:
                if method is None:
                    raise NotImplementedError(name)
                method(*arguments)
            except Refusal as refusal:
                return refusal.args[0]
            except Exception:
                traceback.print_exc()
                return UNSUPPORTED
            return 0

        count = len(inspect.signature(method).parameters) if method else 0
        entry = self._entries.setdefault(name, ctypes.CFUNCTYPE(c_int, *[c_uint64] * count)(enter))
        return ctypes.cast(entry, c_void_p).value

    @property
    def contexts(self):
        """This thread's stack. A context is its GPU's ordinal, plus one."""
        return vars(self._thread).setdefault("contexts", [])

    def queue(self, stream, kind="the caller's", *arguments, name=""):
        clock = self.clocks[stream or 1]
        clock[stream or 1] += 1
        gpu = self.contexts[-1] - 1 if self.contexts else None
        self.work.append(Work(kind, stream or 1, clock.copy(), arguments, gpu, name))
        if stream in self.capturing:
            self._graph.work.append(self.work[-1])
        return self.work[-1]

    def finish(self):
        for clock in self.clocks.values():
            self.finished |= clock

    def _gpu(self):
        if not self.contexts:
            raise Refusal(NO_CONTEXT)
        return self.contexts[-1] - 1

    def _outside_capture(self):
        if self.capturing and getattr(self._thread, "mode", 0) != RELAXED:
            raise Refusal(NOT_IN_CAPTURE)

    def _host_waits_for(self, clock):
        self._outside_capture()
        self.host_waits.append(clock.copy())
        self.finished |= clock

    # Devices and contexts.

    def cuGetErrorName(self, status, text):
        give(text, b"refused", c_char_p)

    cuGetErrorString = cuGetErrorName

    def cuDeviceGetCount(self, count):
        give(count, 2, c_int)

    def cuDeviceGet(self, device, ordinal):
        give(device, small(ordinal), c_int)

    def cuDeviceGetName(self, name, length, device):
        ctypes.memmove(name, b"stub\0", 5)

    def cuDeviceGetUuid(self, uuid, device):
        ctypes.memset(uuid, small(device), 16)

    def cuDeviceGetAttribute(self, value, attribute, device):
        give(value, ATTRIBUTES.get(small(attribute), 1), c_int)

    def cuDevicePrimaryCtxRetain(self, context, device):
        give(context, small(device) + 1)

    def cuDevicePrimaryCtxRelease(self, device):
        pass

    def cuCtxGetCurrent(self, context):
        give(context, self.contexts[-1] if self.contexts else 0)

    def cuCtxGetDevice(self, device):
        give(device, self._gpu(), c_int)

    def cuCtxSynchronize(self):
        self._host_waits_for(functools.reduce(operator.or_, self.clocks.values(), Counter()))

    def cuCtxSetCurrent(self, context):
        self.contexts[-1:] = [context] if context else []

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)

    def cuCtxPopCurrent(self, context):
        give(context, self._gpu() + 1)
        self.contexts.pop()

    # Memory.

    def cuMemGetInfo(self, free, total):
        give(free, GPU_BYTES - sum(self.allocations.values()))
        give(total, GPU_BYTES)

    def cuMemAlloc(self, pointer, nbytes):
        self._outside_capture()
        if sum(self.allocations.values()) + nbytes > self.capacity:
            raise Refusal(OUT_OF_MEMORY)
        give(pointer, address := self._gpu() * GPU_BYTES + next(self._addresses))
        self.allocations[address] = nbytes

    def cuMemFree(self, address):
        self._outside_capture()
        del self.allocations[address]

    def cuMemHostAlloc(self, pointer, nbytes, flags):
        self._gpu()
        give(pointer, address := ctypes.addressof(memory := ctypes.create_string_buffer(nbytes)))
        self.pinned[address] = memory

    def cuMemFreeHost(self, address):
        del self.pinned[address]

    def cuPointerGetAttribute(self, value, attribute, address):
        assert small(attribute) == 9  # the device's ordinal
        if address >= 2 * GPU_BYTES:
            raise Refusal(INVALID_VALUE)
        give(value, address // GPU_BYTES, c_int)

    def _copy(self, kind, address, nbytes, host, stream):
        self._gpu()
        name = "pinned" if self._is_pinned(host, nbytes) else ""
        return self.queue(stream, kind, address, nbytes, host, name=name)

    def _is_pinned(self, host, nbytes):
        return any(0 <= host - at <= len(held) - nbytes for at, held in self.pinned.items())

    def cuMemcpyHtoD(self, target, source, nbytes):
        self._host_waits_for(self._copy("upload", target, nbytes, source, 1).clock)

    def cuMemcpyHtoDAsync(self, target, source, nbytes, stream):
        self._copy("upload", target, nbytes, source, stream)

    def cuMemcpyDtoHAsync(self, target, source, nbytes, stream):
        self._copy("download", source, nbytes, target, stream)

    def cuMemcpyDtoH(self, target, source, nbytes):
        self._host_waits_for(self._copy("download", source, nbytes, target, 1).clock)

    # Streams and events.

    def cuStreamCreate(self, stream, flags):
        self._gpu()
        give(stream, next(self._handles))

    def cuStreamDestroy(self, stream):
        pass

    def cuStreamSynchronize(self, stream):
        self._gpu()
        if stream in self.capturing:
            raise Refusal(NOT_IN_CAPTURE)
        self._host_waits_for(self.clocks[stream or 1])

    def cuStreamIsCapturing(self, stream, status):
        give(status, stream in self.capturing, c_int)

    def cuStreamWaitEvent(self, stream, event, flags):
        self._gpu()
        clock, is_captured = self.events[event]
        if is_captured != (stream in self.capturing):
            raise Refusal(NOT_IN_CAPTURE)
        self.clocks[stream or 1] |= clock

    def cuEventCreate(self, event, flags):
        self._gpu()
        give(event, handle := next(self._handles))
        self.events[handle] = Counter(), False

    def cuEventDestroy(self, event):
        pass

    def cuEventRecord(self, event, stream):
        self._gpu()
        self.events[event] = self.clocks[stream or 1].copy(), stream in self.capturing

    def cuEventQuery(self, event):
        self._outside_capture()
        if not self.finished >= self.events[event][0]:
            raise Refusal(NOT_READY)

    def cuEventSynchronize(self, event):
        clock, is_captured = self.events[event]
        if is_captured:
            raise Refusal(NOT_IN_CAPTURE)
        self._host_waits_for(clock)

    # Graphs, captured one at a time.

    def cuThreadExchangeStreamCaptureMode(self, mode):
        previous = getattr(self._thread, "mode", 0)
        self._thread.mode = c_int.from_address(mode).value
        give(mode, previous, c_int)

    def cuStreamBeginCapture(self, stream, mode):
        self.capturing.add(stream)

    def cuStreamGetCaptureInfo(self, stream, status, capture, graph, nodes, edges, count):
        give(status, stream in self.capturing, c_int)
        give(capture, self._graph.handle)
        give(graph, self._graph.handle)

    def cuStreamEndCapture(self, stream, graph):
        self.capturing.clear()
        give(graph, self._graph.handle)
        self._graphs[self._graph.handle], self._graph = self._graph, Graph(next(self._handles))

    def cuUserObjectCreate(self, user_object, pointer, destructor, references, flags):
        assert small(references) == small(flags) == 1
        give(user_object, handle := next(self._handles))
        self._user_objects[handle] = ctypes.CFUNCTYPE(None, c_void_p)(destructor), pointer

    def cuGraphRetainUserObject(self, graph, user_object, references, flags):
        assert graph == self._graph.handle
        assert small(references) == small(flags) == 1  # the caller's only reference moves
        self._graph.user_objects.append(self._user_objects.pop(user_object))

    def cuGraphInstantiateWithFlags(self, executable, graph, flags):
        give(executable, handle := next(self._handles))
        self._graphs[handle] = self._graphs[graph]
        self._graphs[handle].owners += 1

    def cuGraphLaunch(self, executable, stream):
        for each in self._graphs[executable].work:
            self.queue(stream, each.kind, *each.arguments, name=each.name)

    def cuGraphDestroy(self, handle):
        graph = self._graphs.pop(handle)
        graph.owners -= 1
        if not graph.owners:
            for destructor, pointer in graph.user_objects:
                destructor(pointer)

    cuGraphExecDestroy = cuGraphDestroy

    # Kernels.

    def cuLibraryLoadData(self, library, code, jit, jit_values, jits, options, values, count):
        assert ctypes.string_at(code, 4) == b"\x7fELF"
        give(library, next(self._handles))

    def cuLibraryGetKernel(self, kernel, library, name):
        give(kernel, handle := next(self._handles))
        self._kernels[handle] = re.search(r"kernels\d+([a-z]+)", ctypes.string_at(name).decode())[1]

    def cuLaunchKernel(self, kernel, gx, gy, gz, bx, by, bz, shared, stream, parameters, extra):
        self._gpu()
        assert min(map(small, (gx, gy, gz, bx, by, bz))) > 0
        name = self._kernels[kernel]
        places = (c_uint64 * POINTERS.get(name, 5)).from_address(parameters)
        self.queue(stream, "kernel", *(c_uint64.from_address(at).value for at in places), name=name)
