/* What a translated kernel runs on. Threads run one after another, and every access is checked:
 * that it is aligned, that the test allowed it, and that no other thread's order could change it. */
#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <string.h>

enum { READ = 1, WRITE = 2 };
enum fault { NO_FAULT, MISALIGNED, FORBIDDEN, RACE };

/* Who has used a byte in this launch. */
enum { NOBODY = 0, SEVERAL_READERS = 0x7fff, HAS_WRITTEN = 0x8000 };

/* machine.py has the same struct. An address is an index into the three arrays. */
struct machine {
    uint64_t size;
    char *bytes;
    const uint8_t *rights;
    uint16_t *users;
    const char *argument;
    uint64_t argument_size;
    uint64_t loads[17], stores[17]; /* how many there were of each size */
    uint64_t fault_address;
};

struct xy { uint64_t x, y; };

static struct machine *machine;
static struct xy nctaid, ntid, ctaid, tid;
static uint16_t thread; /* counts from 1, and starts again in a large grid */
static jmp_buf escape;

static void require(int condition, enum fault fault, uint64_t address)
{
    if (!condition) {
        machine->fault_address = address;
        longjmp(escape, fault);
    }
}

static void *reach(uint64_t address, unsigned size, int right)
{
    require(address % size == 0, MISALIGNED, address);
    require(address <= machine->size - size, FORBIDDEN, address);
    for (uint64_t at = address; at < address + size; at++) {
        uint16_t user = machine->users[at];
        int alone = user == NOBODY || (user & ~HAS_WRITTEN) == thread;
        require(machine->rights[at] & right, FORBIDDEN, at);
        require(alone || (right == READ && !(user & HAS_WRITTEN)), RACE, at);
        machine->users[at] = alone ? user | thread | (right == WRITE) * HAS_WRITTEN : SEVERAL_READERS;
    }
    (right == READ ? machine->loads : machine->stores)[size]++;
    return machine->bytes + address;
}

#define load_global(address, size) reach(address, size, READ)
#define store_global(address, size) reach(address, size, WRITE)

static inline const void *load_param(uint64_t address, unsigned size)
{
    require(address % size == 0, MISALIGNED, address);
    require(address <= machine->argument_size - size, FORBIDDEN, address);
    return machine->argument + address;
}

/* ---- Instructions that C has no operator for ---- */

union f32 { uint32_t bits; float value; };
union f64 { uint64_t bits; double value; };
#define f32_of(word) (union f32){.bits = word}.value
#define f64_of(word) (union f64){.bits = word}.value
#define result_f64(number) (union f64){.value = number}.bits

/* Single precision has only one NaN for results. */
static inline uint32_t result_f32(float x) { return x != x ? 0x7fffffff : (union f32){.value = x}.bits; }

static inline uint64_t shift_left(uint64_t x, uint32_t count) { return count < 64 ? x << count : 0; }
static inline uint64_t shift_right_u(uint64_t x, uint32_t count) { return count < 64 ? x >> count : 0; }
static inline int64_t shift_right_s(int64_t x, uint32_t count) { return x >> (count < 64 ? count : 63); }

#define bfe_u32(x, start, length) bfe_u64((uint32_t)(x), start, length)
static inline uint64_t bfe_u64(uint64_t x, uint8_t start, uint8_t length)
{
    return shift_right_u(x, start) & (shift_left(1, length) - 1);
}

/* A float as a signed integer of so many bits. It saturates. What NaN gives is left as garbage. */
static inline int64_t truncated(double x, int bits)
{
    const int64_t most = INT64_MAX >> (64 - bits);
    return x != x ? 0x5a5a5a5a : x >= (double)most ? most : x <= (double)~most ? ~most : (int64_t)x;
}

static inline uint32_t bfind_shiftamt_u32(uint32_t x) { return x ? __builtin_clz(x) : -1; }

static inline uint32_t brev_b32(uint32_t x)
{
    uint32_t reversed = 0;
    for (int bit = 0; bit < 32; bit++)
        reversed |= (x >> bit & 1) << (31 - bit);
    return reversed;
}

/* Each digit of `choices` picks one of eight bytes. With its top bit, it takes just the sign. */
static inline uint32_t prmt_b32(uint32_t low, uint32_t high, uint32_t choices)
{
    uint32_t result = 0;
    for (int i = 0; i < 4; i++, choices >>= 4) {
        int8_t byte = ((uint64_t)high << 32 | low) >> 8 * (choices & 7);
        result |= (uint32_t)(uint8_t)(choices & 8 ? byte >> 7 : byte) << 8 * i;
    }
    return result;
}

static inline uint32_t shf_l_wrap_b32(uint32_t low, uint32_t high, uint32_t count)
{
    return ((uint64_t)high << 32 | low) << count % 32 >> 32;
}

/* ---- A launch ---- */

/* Registers start as garbage. */
#define REGISTERS(name, count) uint64_t name[count]; memset(name, 0xa5, sizeof name)
#define THREAD static void run_thread(void)
THREAD;

__attribute__((visibility("default")))
enum fault launch(struct machine *given, struct xy blocks, struct xy threads)
{
    machine = given, nctaid = blocks, ntid = threads, thread = 0;
    switch (setjmp(escape)) {
    case MISALIGNED: return MISALIGNED;
    case FORBIDDEN: return FORBIDDEN;
    case RACE: return RACE;
    }
    for (ctaid.y = 0; ctaid.y < nctaid.y; ctaid.y++)
        for (ctaid.x = 0; ctaid.x < nctaid.x; ctaid.x++)
            for (tid.x = 0; tid.x < ntid.x; tid.x++) {
                thread = thread % (SEVERAL_READERS - 1) + 1;
                run_thread();
            }
    return NO_FAULT;
}
