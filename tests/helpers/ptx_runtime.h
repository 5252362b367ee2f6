/* Runs a translated kernel on one CPU thread, and checks every memory access.
 *
 * Blocks run one after another. Within a block each thread runs up to its next barrier; the time
 * between two barriers is an epoch. Accesses by two threads are ordered only if a barrier of their
 * block lies between them, so a race is found whichever order would have made it visible.
 *
 * The includer defines REGISTERS, LOCAL_BYTES and ELEMENT_BYTES, and then run_to_barrier().
 */
#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef uint8_t u8, b8, pred;
typedef uint16_t u16, b16;
typedef uint32_t u32, b32;
typedef uint64_t u64, b64;
typedef int8_t s8;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;
typedef __int128 s128;
typedef _Float16 f16;
typedef float f32;
typedef double f64;

typedef union {
    u64 u64, b64; u32 u32, b32; u16 u16, b16; u8 u8, b8, pred;
    s64 s64; s32 s32; s16 s16; s8 s8;
    f64 f64; f32 f32; f16 f16;
} Register;

enum { STARTING = 0, FINISHED = -1 };

typedef struct {
    Register registers[REGISTERS];
    _Alignas(16) char local[LOCAL_BYTES];
    u32 tid[3];
    int position; /* STARTING, FINISHED, or the statement number of the barrier it waits at */
} Thread;

enum { SEVERAL_THREADS = -1 };

typedef struct { u32 epoch; s32 thread; } Access; /* epoch 0 means never */
typedef struct { Access write, read; } History;   /* of ELEMENT_BYTES of memory */

/* These three are mirrored in ptx_runner.py. */
typedef enum { GENERIC, GLOBAL, SHARED, LOCAL, CONST } Space;
typedef struct { u64 address, size, space, writable; char *data; History *history; } Region;
typedef struct { const char *what; u32 statement, block[3], thread[3]; } Fault;

static const u64 *parameters;
static const Region *regions; /* ends with one whose address is 0 */
static u32 nctaid[3], ntid[3], ctaid[3];
static u32 epoch, first_epoch_of_block;
static Thread *threads, *thread;
static Fault *fault;
static jmp_buf abandon;

static int run_to_barrier(Register *r);

static _Noreturn void fail(const char *what, u32 statement) {
    fault->what = what;
    fault->statement = statement;
    memcpy(fault->block, ctaid, sizeof ctaid);
    memcpy(fault->thread, thread->tid, sizeof thread->tid);
    longjmp(abandon, 1);
}

static int by_earlier_block(Access past) {
    return past.epoch && past.epoch < first_epoch_of_block;
}

static int unordered(Access past, Access now, Space space) {
    if (by_earlier_block(past)) return space == GLOBAL; /* shared memory is the block's own */
    return past.epoch == now.epoch && past.thread != now.thread;
}

static void record(History *cell, Space space, int writing, u32 statement) {
    Access now = {epoch, thread - threads};
    if (unordered(cell->write, now, space) || (writing && unordered(cell->read, now, space)))
        fail(space == SHARED ? "shared-memory race" : "global-memory race", statement);
    if (writing)
        cell->write = now;
    else if (space == SHARED && cell->write.epoch < first_epoch_of_block)
        fail("read of unwritten shared memory", statement);
    else if (unordered(cell->read, now, space))
        cell->read.thread = SEVERAL_THREADS;
    else
        cell->read = now;
}

static const Region *region_holding(Space space, u64 address, u64 size) {
    for (const Region *region = regions; region->address; region++)
        if ((space == GENERIC || space == region->space) && size <= region->size
            && address - region->address <= region->size - size)
            return region;
    return NULL;
}

/* Where the bytes at a device address are kept, once the access has passed every check. */
static __attribute__((noinline)) void *locate(
    Space space, u64 address, u64 size, int writing, u32 statement
) {
    if (space == SHARED) address = (u32)address;
    const Region *region = region_holding(space, address, size);
    if (!region) fail("access out of bounds", statement);
    if (address & (size - 1)) fail("misaligned access", statement);
    if (writing && !region->writable) fail("write to a read-only array", statement);

    u64 offset = address - region->address;
    if (region->space == LOCAL) return thread->local + offset;
    if (region->writable)
        for (u64 byte = offset; byte < offset + size; byte += ELEMENT_BYTES)
            record(&region->history[byte / ELEMENT_BYTES], region->space, writing, statement);
    return region->data + offset;
}

static void run_block(u32 thread_count) {
    memset(threads, 0xff, thread_count * sizeof(Thread)); /* what is never set reads as NaN */
    for (u32 i = 0; i < thread_count; i++) {
        threads[i].tid[0] = i % ntid[0];
        threads[i].tid[1] = i / ntid[0] % ntid[1];
        threads[i].tid[2] = i / ntid[0] / ntid[1];
        threads[i].position = STARTING;
    }
    for (first_epoch_of_block = epoch; threads->position != FINISHED; epoch++)
        for (thread = threads; thread < threads + thread_count; thread++) {
            int position = thread->position = run_to_barrier(thread->registers);
            if (position != threads->position)
                fail("divergent barrier", position == FINISHED ? threads->position : position);
        }
}

void launch(const u32 *grid, const u32 *block, const u64 *values, const Region *memory, Fault *out) {
    u32 thread_count = block[0] * block[1] * block[2];
    memcpy(nctaid, grid, sizeof nctaid);
    memcpy(ntid, block, sizeof ntid);
    parameters = values;
    regions = memory;
    fault = out;
    epoch = 1;
    threads = malloc(thread_count * sizeof(Thread));
    if (!setjmp(abandon))
        for (ctaid[2] = 0; ctaid[2] < grid[2]; ctaid[2]++)
            for (ctaid[1] = 0; ctaid[1] < grid[1]; ctaid[1]++)
                for (ctaid[0] = 0; ctaid[0] < grid[0]; ctaid[0]++)
                    run_block(thread_count);
    free(threads);
}

/* Instructions that are more than a C expression. */

static inline u64 low_bits(u32 count) { return count < 64 ? (1ULL << count) - 1 : ~0ULL; }

/* `value` arrives extended by its own signedness, so that bits past its top are right. */
static inline u64 extract_bits(s128 value, u8 start, u8 count, int is_signed) {
    u64 field = value >> (start < 64 ? start : 64) & low_bits(count);
    int negative = is_signed && count && field >> (count < 64 ? count - 1 : 63) & 1;
    return negative ? field | ~low_bits(count) : field;
}

static inline u64 insert_bits(u64 field, u64 base, u8 start, u8 count) {
    if (start >= 64) return base;
    u64 mask = low_bits(count) << start;
    return (base & ~mask) | (field << start & mask);
}

static inline s128 saturate(f64 value, s128 lowest, s128 highest) {
    return isnan(value) ? 0 : value <= lowest ? lowest : value >= highest ? highest : (s128)value;
}
