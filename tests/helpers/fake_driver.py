"""Two GPUs that run nothing, underneath numba-cuda's real arrays, streams, events and launcher.

Pointers are made up. Each stream has a vector clock, so the driver can tell whether one piece of
work is certain to finish before another starts. Installing it lasts for the rest of the process.
"""

import itertools
from collections import Counter, defaultdict
from types import SimpleNamespace
from typing import NamedTuple

from numba.cuda import codegen, dispatcher
from numba.cuda.cudadrv import driver as module

RESULT = module.binding.CUresult
GPU_BYTES = 2**40  # of each device's addresses


class Work(NamedTuple):
    kind: str
    stream: int
    clock: Counter
    arguments: tuple
    gpu: int

    def follows(self, other):
        return self is not other and self.clock >= other.clock


class FakeDriver:
    def __init__(self):
        self.contexts, self.allocations, self.capacity = [], {}, GPU_BYTES
        self.work, self.host_waits, self.finished = [], [], Counter()
        self.clocks, self.events = defaultdict(Counter), {}
        self._handles, self._addresses = itertools.count(100), itertools.count(2**30, 2**24)

    def install(self):
        real = module.driver
        real.is_initialized, real.initialization_error = True, None
        module._logger = module.make_logger()
        for name in dir(self):
            if name.startswith("cu"):
                setattr(real, name, getattr(self, name))
        module.binding.cuEventQuery = self._query
        module.ExperimentalDevice = self._device
        codegen.CUDACodeLibrary.get_cufunc = lambda library: SimpleNamespace(kernel=library.name)
        dispatcher._Kernel.bind = lambda kernel: None
        dispatcher.launch = lambda stream, config, kernel, *arguments: self.queue(
            int(stream.handle), "kernel", *arguments
        )
        return self

    def queue(self, stream, kind="the caller's", *arguments):
        clock = self.clocks[int(stream)]
        clock[int(stream)] += 1
        gpu = self.contexts[-1] - 1 if self.contexts else None
        self.work.append(Work(kind, int(stream), clock.copy(), arguments, gpu))
        return self.work[-1]

    def finish(self):
        for clock in self.clocks.values():
            self.finished |= clock

    def _device(self, ordinal):
        def set_current():
            if self.contexts[-1:] != [ordinal + 1]:
                self.contexts.append(ordinal + 1)

        return SimpleNamespace(
            device_id=ordinal, compute_capability=(9, 0), name="fake", uuid=ordinal,
            set_current=set_current,
            context=SimpleNamespace(handle=module.binding.CUcontext(ordinal + 1)),
        )  # fmt: skip

    def _query(self, event):
        done = self.finished >= self.events[int(event)]
        return (RESULT.CUDA_SUCCESS if done else RESULT.CUDA_ERROR_NOT_READY,)

    def _host_waits_for(self, clock):
        self.host_waits.append(clock.copy())
        self.finished |= clock

    def cuDeviceGetCount(self):
        return 2

    def cuCtxGetCurrent(self):
        return module.binding.CUcontext(self.contexts[-1] if self.contexts else 0)

    def cuCtxGetDevice(self):
        return self.contexts[-1] - 1

    def cuCtxPushCurrent(self, context):
        self.contexts.append(int(context))

    def cuCtxPopCurrent(self):
        return self.contexts.pop()

    def cuMemGetInfo(self):
        return GPU_BYTES, GPU_BYTES

    def cuMemAlloc(self, nbytes):
        if sum(self.allocations.values()) + nbytes > self.capacity:
            raise module.CudaAPIError(RESULT.CUDA_ERROR_OUT_OF_MEMORY, "out of memory")
        address = self.cuCtxGetDevice() * GPU_BYTES + next(self._addresses)
        self.allocations[address] = nbytes
        return module.binding.CUdeviceptr(address)

    def cuMemFree(self, address):
        del self.allocations[int(address)]

    def cuPointerGetAttribute(self, attribute, address):
        assert attribute.name == "CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL"
        return address // GPU_BYTES

    def cuMemcpyHtoDAsync(self, target, source, nbytes, stream):
        self.queue(stream, "upload", target, nbytes)

    def cuMemcpyDtoHAsync(self, target, source, nbytes, stream):
        self.queue(stream, "download", source, nbytes)

    def cuMemcpyDtoH(self, target, source, nbytes):
        self._host_waits_for(self.queue(1, "download", source, nbytes).clock)

    def cuStreamCreate(self, flags):
        return module.binding.CUstream(next(self._handles))

    def cuStreamDestroy(self, stream):
        pass

    def cuStreamSynchronize(self, stream):
        self._host_waits_for(self.clocks[int(stream)])

    def cuStreamWaitEvent(self, stream, event, flags):
        self.clocks[int(stream)] |= self.events[event]

    def cuEventCreate(self, flags):
        self.events[handle := next(self._handles)] = Counter()
        return module.binding.CUevent(handle)

    def cuEventDestroy(self, event):
        pass

    def cuEventRecord(self, event, stream):
        self.events[event] = self.clocks[int(stream)].copy()

    def cuEventSynchronize(self, event):
        self._host_waits_for(self.events[event])
