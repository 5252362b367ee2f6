"""The pool: leases, growth, limits, allocators, threads, interrupts and fork."""

import gc
import itertools
import math
import mmap
import os
import random
import signal
import sys
import threading
import time
import traceback
import tracemalloc
import weakref
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from convws import WorkspaceError, WorkspacePool, default_pool, set_default_pool

KIB = 1024
PATIENCE = 30  # seconds; turns a hang into a failure

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")


def limited(nbytes, **options):
    return WorkspacePool(nbytes / 2**20, **options)


def plan_of(nbytes):
    return SimpleNamespace(workspace_bytes=nbytes)


def misaligned(nbytes, past=1):
    memory = np.empty(nbytes + 128, np.uint8)
    return memory[-memory.ctypes.data % 64 + past :][:nbytes]


def use(pool, nbytes):
    with pool.lease() as space:
        return space.array(nbytes, np.uint8).ctypes.data


def in_thread(function, *arguments):
    """Unlike an executor's, this thread cannot keep a failed test run from exiting."""
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


@contextmanager
def held_by_another_thread(pool, nbytes):
    taken, finished = threading.Event(), threading.Event()

    def hold():
        with pool._workspace(nbytes):
            taken.set()
            assert finished.wait(PATIENCE)

    holder = in_thread(hold)
    assert taken.wait(PATIENCE)
    try:
        yield
    finally:
        finished.set()
        holder.result(PATIENCE)


def await_waiters(pool, count):
    deadline = time.monotonic() + PATIENCE
    while len(pool._ledger._waiting) != count:
        assert time.monotonic() < deadline
        time.sleep(0.001)


def run_in_child(check):
    pid = os.fork()
    if pid == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(PATIENCE)
            check()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0


class TestLeases:
    def test_a_later_and_larger_array_leaves_earlier_ones_intact(self):
        with WorkspacePool().lease() as space:
            flags = space.array((100,), bool)
            flags[:] = np.arange(100) % 3 == 0
            values = space.array((flags.sum(), 3000), "float32")
            values[:] = np.nan
            assert values.shape == (34, 3000)
            np.testing.assert_array_equal(flags, np.arange(100) % 3 == 0)

    @pytest.mark.parametrize("shape", [5, np.int8(5), (), [2, 3], (0, 4), np.array([2, 2])])
    @pytest.mark.parametrize("dtype", [bool, "complex128", "i2,f8", "U3"])
    def test_arrays_are_like_those_of_numpy_empty(self, shape, dtype):
        expected = np.empty(shape, dtype)
        with WorkspacePool().lease() as space:
            array = space.array(shape, dtype)
            assert (array.shape, array.dtype) == (expected.shape, expected.dtype)
            assert array.flags.c_contiguous
            assert array.flags.writeable

    @pytest.mark.parametrize(
        ("shape", "dtype", "error", "message"),
        [
            ((-1,), "f4", ValueError, r"shape.*\(-1,\)"),
            ((2.0,), "f4", TypeError, r"shape.*\(2.0,\)"),
            (None, "f4", TypeError, "shape.*None"),
            (3, object, TypeError, "dtype.*objects"),
            (3, "f4,O", TypeError, "dtype.*objects"),
            (3, str, TypeError, "dtype.*fixed size"),
            (3, "real", TypeError, "dtype.*'real'"),
            ((2**40, 2**40), "f4", WorkspaceError, str(2**82)),
        ],
    )
    def test_bad_arrays(self, shape, dtype, error, message):
        with WorkspacePool().lease() as space, pytest.raises(error, match=message):
            space.array(shape, dtype)

    def test_a_lease_works_only_inside_one_block(self):
        lease = WorkspacePool().lease()
        with pytest.raises(ValueError, match="not open"):
            lease.array(1, "f4")
        with lease, pytest.raises(ValueError, match="already open"):
            lease.__enter__()
        with pytest.raises(ValueError, match="not open"):
            lease.array(1, "f4")

    def test_an_exception_ends_the_lease(self):
        pool = WorkspacePool()
        with pytest.raises(IndexError), pool.lease() as space:
            space.array(KIB, "u1")[KIB] = 0
        assert pool.stats().in_use_bytes == 0

    def test_workspace_views_are_bounded(self):
        pool = WorkspacePool()
        pool.reserve(plan_of(4 * KIB))
        with pool._workspace(64), pool._workspace(256) as workspace:
            assert workspace.array(192, (4, 4), "f4").ctypes.data == workspace.address + 192
            for offset in (-64, 196):
                with pytest.raises(ValueError, match=f"offset {offset}"):
                    workspace.array(offset, (4, 4), "f4")
        with pytest.raises(ValueError, match="not open"):
            workspace.array(0, 1, "f4")

    def test_an_empty_workspace_needs_nothing(self):
        with WorkspacePool(0)._workspace(0) as workspace:
            assert workspace.address % 64 == 0
            assert workspace.array(0, (0, 3), "f4").shape == (0, 3)

    def test_only_the_documented_names_are_public(self):
        def public(thing):
            return {name for name in dir(thing) if not name.startswith("_")}

        pool = WorkspacePool()
        assert public(pool) == {"over", "on_disk", "lease", "reserve", "stats", "trim"}
        assert public(pool.lease()) == {"array"}
        sizes = {"held_bytes", "in_use_bytes", "peak_bytes", "largest_free_bytes"}
        assert public(pool.stats()) == sizes | {"allocations", "reuses"}


class TestGrowth:
    def test_stats_and_trim(self):
        pool = WorkspacePool()
        use(pool, 1000)
        with pool.lease() as space:
            space.array(100, "u1")
            use(pool, 2 * KIB)
            pool.trim()
            stats = pool.stats()
        assert (stats.held_bytes, stats.in_use_bytes, stats.largest_free_bytes) == (KIB, 128, 896)
        assert (stats.peak_bytes, stats.allocations, stats.reuses) == (2 * KIB + 128, 2, 1)

    def test_an_idle_pool_uses_its_smallest_block_that_fits(self):
        pool = WorkspacePool()
        with pool.lease() as space:
            addresses = [space.array(n * KIB, "u1").ctypes.data for n in (4, 1, 2)]
        assert [use(pool, n * KIB) for n in (3, 1, 2)] == addresses

    def test_outgrown_blocks_are_freed_before_the_next_is_allocated(self):
        pool = WorkspacePool()
        tracemalloc.start()
        try:
            for mib in (1, 2, 3):
                with pool._workspace(mib * 2**20) as _still_referenced:
                    pass
            peak = tracemalloc.get_traced_memory()[1]
            pool.trim()
            left = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
        assert 3 * 2**20 <= peak < 3.5 * 2**20
        assert left < 2**19

    def test_reserved_plans_allocate_nothing(self):
        pool = WorkspacePool()
        pool.reserve()
        sizes = [KIB, 8 * KIB, 0, 2 * KIB]
        pool.reserve(*map(plan_of, sizes))
        assert (pool.stats().held_bytes, pool.stats().peak_bytes) == (8 * KIB, 0)
        for nbytes in sizes:
            use(pool, nbytes)
        assert pool.stats().allocations == 1

    def test_reserve_refuses_what_it_cannot_serve(self):
        with pytest.raises(WorkspaceError, match=r"2048.*limit is 1024"):
            limited(KIB).reserve(plan_of(2 * KIB))
        with pytest.raises(TypeError, match=r"plans.*list"):
            WorkspacePool().reserve([plan_of(KIB)])

    @pytest.mark.parametrize("allocator", [None, bytearray, misaligned])
    def test_exactly_the_limit_fits(self, allocator):
        pool = limited(4 * KIB, allocator=allocator)
        use(pool, KIB)
        assert use(pool, 4 * KIB) % 64 == 0
        assert pool.stats().held_bytes == 4 * KIB
        with pytest.raises(WorkspaceError, match="limit is 4096"):
            use(pool, 4 * KIB + 1)

    def test_a_dropped_pool_frees_its_memory(self):
        buffer = np.empty(KIB, np.uint8)
        pool, memory = WorkspacePool.over(buffer), weakref.ref(buffer)
        use(pool, 64)
        del buffer, pool
        assert memory() is None


class TestArguments:
    @pytest.mark.parametrize(
        ("limit_mb", "nbytes"),
        [(None, math.inf), (math.inf, math.inf), (0, 0), (0.001, KIB), (np.int8(2), 2**21)],
    )
    def test_limits(self, limit_mb, nbytes):
        assert WorkspacePool(limit_mb)._limit_bytes == nbytes

    @pytest.mark.parametrize(
        ("name", "value", "error"),
        [
            ("limit_mb", -1, ValueError),
            ("limit_mb", math.nan, ValueError),
            ("limit_mb", "1", TypeError),
            ("limit_mb", True, TypeError),
            ("allocator", bytearray(8), TypeError),
            ("device", "gpu", ValueError),
            ("device", "cuda:-1", ValueError),
            ("device", 0, TypeError),
        ],
    )
    def test_bad_arguments(self, name, value, error):
        with pytest.raises(error, match=f"{name} must.*got"):
            WorkspacePool(**{name: value})

    def test_the_default_pool(self):
        previous, pool = default_pool(), WorkspacePool(1)
        set_default_pool(pool)
        try:
            assert in_thread(default_pool, "cpu").result(PATIENCE) is pool
        finally:
            set_default_pool(previous)
        with pytest.raises(TypeError, match=r"pool must.*NoneType"):
            set_default_pool(None)
        with pytest.raises(ValueError, match=r"device must.*got 'gpu'"):
            default_pool("gpu")


BAD_BUFFERS = [
    (bytes, ValueError, "read-only bytes"),
    (lambda nbytes: None, TypeError, "NoneType"),
    (lambda nbytes: np.empty(nbytes, object), TypeError, "dtype object"),
    (lambda nbytes: np.empty(nbytes, "f4")[::2], ValueError, "contiguous"),
]


class TestCallersMemory:
    @pytest.mark.parametrize(("past", "usable"), [(0, KIB), (1, KIB - 64), (63, KIB - 64)])
    def test_over_uses_the_aligned_part_and_nothing_else(self, past, usable):
        buffer = misaligned(KIB, past)
        pool = WorkspacePool.over(buffer)
        pool.trim()
        assert pool._limit_bytes == pool.stats().held_bytes == usable
        assert use(pool, usable) == buffer.ctypes.data + -past % 64
        with pytest.raises(WorkspaceError):
            use(pool, usable + 1)
        assert pool.stats().allocations == 0

    def test_over_takes_any_contiguous_array(self):
        buffer = np.empty((32, 32), "f8", order="F")
        with WorkspacePool.over(buffer).lease() as space:
            assert np.shares_memory(space.array(8000, "u1"), buffer)
        assert WorkspacePool.over(bytearray())._limit_bytes == 0

    @pytest.mark.parametrize(("make", "error", "message"), BAD_BUFFERS)
    def test_over_refuses_bad_buffers(self, make, error, message):
        with pytest.raises(error, match=f"buffer must.*{message}"):
            WorkspacePool.over(make(KIB))

    @pytest.mark.parametrize(
        ("make", "error", "message"),
        [*BAD_BUFFERS, (lambda nbytes: bytearray(100), ValueError, "at least.*got 100")],
    )
    def test_a_bad_allocation_leaves_the_pool_usable(self, make, error, message):
        makers = iter([make, bytearray])
        pool = limited(KIB, allocator=lambda nbytes: next(makers)(nbytes))
        with pytest.raises(error, match=f"allocator.*{message}"):
            use(pool, KIB)
        assert pool.stats() == WorkspacePool().stats()
        in_thread(use, pool, KIB).result(PATIENCE)

    def test_memory_error_is_retried_once_with_idle_blocks_freed(self):
        held_at_call = []

        def allocator(nbytes):
            held_at_call.append(pool.stats().held_bytes)
            if len(held_at_call) in (2, 4, 5):
                raise MemoryError
            return bytearray(nbytes)

        pool = WorkspacePool(allocator=allocator)
        use(pool, KIB)
        use(pool, 2 * KIB)
        with pytest.raises(WorkspaceError, match="allocator could not provide 4096"):
            use(pool, 4 * KIB)
        use(pool, 4 * KIB)
        assert held_at_call == [0] * 6

    def test_an_allocator_cannot_hand_out_memory_twice(self):
        buffer = bytearray(4 * KIB)
        pool = WorkspacePool(allocator=lambda nbytes: buffer)
        with pool._workspace(KIB), pytest.raises(ValueError, match="new memory"):
            use(pool, KIB)

    def test_an_allocator_cannot_lease_from_its_own_pool(self):
        pool = WorkspacePool(allocator=lambda nbytes: use(pool, nbytes))
        with pytest.raises(RuntimeError, match="pool of its own"):
            use(pool, KIB)


class TestThreads:
    def test_waiters_are_served_in_order_even_if_a_later_one_fits(self):
        pool = limited(4 * KIB)
        served = []

        def call(nbytes):
            with pool._workspace(nbytes):
                served.append(nbytes)

        with pool.lease() as space:
            space.array(KIB, "u1")
            large = in_thread(call, 4 * KIB)
            await_waiters(pool, 1)
            small = in_thread(call, 64)
            await_waiters(pool, 2)
            space.array(KIB, "u1")  # a holder does not queue
            assert served == []
        large.result(PATIENCE)
        small.result(PATIENCE)
        assert served == [4 * KIB, 64]

    def test_the_end_of_a_lease_wakes_waiters_without_polling(self, monkeypatch):
        monkeypatch.setattr("convws._memory.ledger._RECHECK_SECONDS", 10 * PATIENCE)
        pool = limited(KIB)
        with pool._workspace(KIB):
            waiters = [in_thread(use, pool, KIB), in_thread(pool.reserve, plan_of(KIB))]
            await_waiters(pool, 2)
        for waiter in waiters:
            waiter.result(PATIENCE)

    @pytest.mark.parametrize("same_pool", [True, False])
    def test_a_holder_raises_rather_than_waits(self, same_pool):
        pool = limited(2 * KIB)
        first = pool if same_pool else WorkspacePool()

        def ask_twice():
            with first._workspace(KIB):
                use(pool, 2 * KIB)

        with held_by_another_thread(pool, KIB), pytest.raises(WorkspaceError, match="holds a"):
            in_thread(ask_twice).result(PATIENCE)

    def test_a_request_above_the_limit_does_not_queue(self):
        pool = limited(KIB)
        with pool._workspace(KIB):
            waiter = in_thread(use, pool, KIB)
            await_waiters(pool, 1)
            with pytest.raises(WorkspaceError, match="limit is"):
                in_thread(use, pool, 2 * KIB).result(PATIENCE)
        waiter.result(PATIENCE)

    @pytest.mark.parametrize("owns_memory", [True, False])
    def test_contending_threads_never_share_bytes(self, owns_memory):
        limit = 16 * KIB
        pool = limited(limit) if owns_memory else WorkspacePool.over(misaligned(limit, 0))

        def work(mark):
            sizes = random.Random(mark)
            for _ in range(100):
                nbytes = 64 * sizes.randint(1, limit // 64)
                with pool._workspace(nbytes) as workspace:
                    array = workspace.array(0, nbytes, "u1")
                    array[:] = mark
                    time.sleep(0)
                    assert pool.stats().held_bytes <= limit
                    assert (array == mark).all()
                pool.trim()

        interval = sys.getswitchinterval()
        sys.setswitchinterval(1e-5)
        try:
            for worker in [in_thread(work, mark) for mark in range(6)]:
                worker.result(PATIENCE)
        finally:
            sys.setswitchinterval(interval)
        assert pool.stats().in_use_bytes == 0


def interrupt_at(step, function, pool):
    """Raise KeyboardInterrupt before the given bytecode; return whether it was reached."""
    steps = itertools.count()

    def trace(frame, event, argument):
        frame.f_trace_opcodes = True
        if event == "opcode" and next(steps) == step:
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys._getframe().f_trace_opcodes = True  # Python 3.12 wants this before settrace
    gc.disable()  # or the interrupt could land in some collector callback
    sys.settrace(trace)
    try:
        function(pool)
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
        gc.enable()
    return False


def warm_call(pool):
    with pool._workspace(KIB):
        pass


def growing_lease(pool):
    with pool.lease() as space:
        space.array(2 * KIB, "u1")
    pool.trim()


class TestInterrupts:
    @pytest.mark.parametrize("function", [warm_call, growing_lease])
    def test_an_interrupt_at_any_bytecode_leaves_the_pool_whole(self, function):
        for step in itertools.count():
            pool = limited(4 * KIB)
            with pool._workspace(KIB):
                warm_call(pool)
                if not interrupt_at(step, function, pool):
                    break
                assert pool.stats().in_use_bytes == KIB, step
            assert not pool._ledger._lock._is_owned(), step
            use(pool, 4 * KIB)
        assert step > 100

    def test_an_interrupt_at_any_bytecode_of_a_call_on_an_idle_pool(self):
        pool = limited(KIB)
        for step in itertools.count():
            warm_call(pool)
            if not interrupt_at(step, warm_call, pool):
                break
            assert pool.stats().in_use_bytes == 0, step
        assert step > 100

    def test_a_lease_that_missed_its_exit_frees_a_waiter_once_collected(self):
        pool = limited(KIB)
        abandoned = pool._workspace(KIB).__enter__()
        waiter = in_thread(use, pool, KIB)
        await_waiters(pool, 1)
        del abandoned
        waiter.result(PATIENCE)

    @pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
    def test_ctrl_c_ends_a_wait(self):
        pool = limited(2 * KIB)

        def press_ctrl_c():
            await_waiters(pool, 1)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            with held_by_another_thread(pool, KIB):
                in_thread(press_ctrl_c)
                with pytest.raises(KeyboardInterrupt):
                    use(pool, 2 * KIB)
                in_thread(use, pool, KIB).result(PATIENCE)
        finally:
            signal.signal(signal.SIGINT, previous)


@needs_fork
class TestFork:
    def test_the_child_keeps_only_the_forking_threads_leases(self):
        pool = WorkspacePool.over(misaligned(4 * KIB, 0))
        with held_by_another_thread(pool, 3 * KIB), pool.lease() as space:
            mine = space.array(KIB, "u1")
            mine[:] = 7
            waiter = in_thread(use, pool, KIB)
            await_waiters(pool, 1)

            def check():
                assert pool.stats().in_use_bytes == KIB
                space.array(3 * KIB, "u1")[:] = 0
                assert (mine == 7).all()

            run_in_child(check)
        waiter.result(PATIENCE)

    def test_fork_while_another_thread_has_the_lock(self):
        inside, forked = threading.Event(), threading.Event()

        def allocator(nbytes):
            if not inside.is_set():
                inside.set()
                assert forked.wait(PATIENCE)
            return bytearray(nbytes)

        pool = limited(KIB, allocator=allocator)
        other = in_thread(use, pool, KIB)
        assert inside.wait(PATIENCE)
        try:
            run_in_child(lambda: use(pool, KIB))
        finally:
            forked.set()
        other.result(PATIENCE)

    def test_shared_mappings_are_not_scratch_for_the_child(self):
        pool = limited(2 * KIB, allocator=lambda nbytes: mmap.mmap(-1, nbytes))
        pool.reserve(plan_of(2 * KIB))

        def scribble():
            with pool.lease() as space:
                space.array(2 * KIB, "u1")[:] = 0

        with pool.lease() as space:
            mine = space.array(KIB, "u1")
            mine[:] = 7
            run_in_child(scribble)
            assert (mine == 7).all()

    def test_a_callers_shared_mapping_is_refused_in_the_child(self):
        pool = WorkspacePool.over(np.frombuffer(mmap.mmap(-1, 4 * KIB), "f4"))

        def check():
            with pytest.raises(WorkspaceError, match="inherited through fork"):
                use(pool, KIB)

        run_in_child(check)
        use(pool, 4 * KIB)


class PoolMachine(RuleBasedStateMachine):
    """Checks the pool against nothing but the addresses and contents of its arrays."""

    LIMIT = 4 * KIB
    sizes = st.integers(0, 300) | st.integers(0, LIMIT + 100)
    choices = st.integers(0, 99)

    def __init__(self):
        super().__init__()
        self.leases = []
        self.marks = itertools.cycle(range(1, 256))
        self.peak = 0

    @initialize(kind=st.sampled_from(["unlimited", "limited", "over"]))
    def make_pool(self, kind):
        self.limit = math.inf if kind == "unlimited" else self.LIMIT
        self.grows = kind != "over"
        if self.grows:
            self.pool = limited(self.limit, allocator=misaligned)
        else:
            self.pool = WorkspacePool.over(misaligned(self.LIMIT + 63))
        self.begin()

    def arrays(self):
        return [entry for lease in self.leases for entry in lease.arrays]

    @rule()
    def begin(self):
        stack = ExitStack()
        space = stack.enter_context(self.pool.lease())
        self.leases.append(SimpleNamespace(end=stack.close, space=space, arrays=[]))

    @precondition(lambda self: self.leases)
    @rule(choice=choices, sizes=st.lists(sizes, min_size=1, max_size=3))
    def take(self, choice, sizes):
        lease = self.leases[choice % len(self.leases)]
        for nbytes in sizes:
            before = self.pool.stats()
            try:
                array = lease.space.array(nbytes, "u1")
            except WorkspaceError:
                assert nbytes > before.largest_free_bytes
                assert nbytes > self.limit - before.held_bytes
                assert nbytes > self.limit or before.in_use_bytes
                assert self.pool.stats() == before
                continue
            grew = self.pool.stats().allocations - before.allocations
            assert grew == (nbytes > before.largest_free_bytes)
            array[:] = mark = next(self.marks)
            if nbytes:
                lease.arrays.append((array, mark))

    @precondition(lambda self: self.leases)
    @rule(choice=choices)
    def end(self, choice):
        self.leases.pop(choice % len(self.leases)).end()

    @rule()
    def trim(self):
        self.pool.trim()
        if not self.arrays():
            assert self.pool.stats().largest_free_bytes == (0 if self.grows else self.LIMIT)

    @invariant()
    def arrays_are_aligned_disjoint_and_intact(self):
        spans = sorted((array.ctypes.data, array.nbytes) for array, _ in self.arrays())
        assert all(address % 64 == 0 for address, _ in spans)
        assert all(sum(low) <= high[0] for low, high in itertools.pairwise(spans))
        assert all((array == mark).all() for array, mark in self.arrays())

    @invariant()
    def stats_add_up(self):
        stats = self.pool.stats()
        in_use = sum(math.ceil(array.nbytes / 64) * 64 for array, _ in self.arrays())
        self.peak = max(self.peak, in_use)
        assert (stats.in_use_bytes, stats.peak_bytes) == (in_use, self.peak)
        assert in_use + stats.largest_free_bytes <= stats.held_bytes <= self.limit

    def teardown(self):
        for lease in self.leases:
            lease.end()


TestPoolMachine = PoolMachine.TestCase
TestPoolMachine.settings = settings(
    derandomize=True, deadline=None, max_examples=40, stateful_step_count=30
)
