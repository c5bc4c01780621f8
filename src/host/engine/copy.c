/* Copying into a slot and out of it, with ordinary stores or with streaming ones.
 *
 * An ordinary store first takes its cache line from memory, or from the core that last read it.
 * A streaming store goes straight to memory, where the next reader has to fetch it. */
#include <string.h>

#include "shared.h"

#ifdef __x86_64__
#include <x86intrin.h>

#define STREAM_FROM_BYTES ((size_t)16 << 20) /* a result this large does not stay in the cache */
#define TIMED_FROM_BYTES 4096
#define COPIES_PER_TRIAL 256
#define STREAMING_HANDICAP 1.5 /* for what it costs the reader */

__attribute__((target("avx2")))
static void stream(char *to, const char *from, size_t bytes, uintptr_t soon)
{
    size_t head = -(uintptr_t)to % 64, end = bytes - (bytes - head) % 64;
    memcpy(to, from, head);
    for (size_t i = head; i < end; i += 64) {
        const __m256i *line = (const __m256i *)(from + i);
        _mm256_stream_si256((__m256i *)(to + i), _mm256_loadu_si256(line));
        _mm256_stream_si256((__m256i *)(to + i) + 1, _mm256_loadu_si256(line + 1));
        if (soon)
            _mm_prefetch((const void *)(soon + i), _MM_HINT_T1);
    }
    _mm_sfence(); /* streaming stores are not ordered with later ones */
    memcpy(to + end, from + end, bytes - end);
}

__attribute__((target("avx2")))
static void copy_by_vectors(char *to, const char *from, size_t bytes)
{
    size_t end = bytes - bytes % 128;
    for (size_t i = 0; i < end; i += 128) {
        const __m256i *source = (const __m256i *)(from + i);
        __m256i a = _mm256_loadu_si256(source), b = _mm256_loadu_si256(source + 1);
        __m256i c = _mm256_loadu_si256(source + 2), d = _mm256_loadu_si256(source + 3);
        __m256i *target = (__m256i *)(to + i);
        _mm256_storeu_si256(target, a), _mm256_storeu_si256(target + 1, b);
        _mm256_storeu_si256(target + 2, c), _mm256_storeu_si256(target + 3, d);
    }
    memcpy(to + end, from + end, bytes - end);
}

/* Ordinary stores win if the reader is near, or has just written to the same lines. If it is on
 * another die or socket they can be ten times slower. Ranks move, and a virtual machine hides where
 * they are. So time every copy, take the cheaper way, and now and then try the other. */
static void copy_the_cheaper_way(struct costs *costs, void *to, const void *from, size_t bytes)
{
    bool streaming = STREAMING_HANDICAP * costs->other < costs->usual;
    if (is_trial(++costs->uses, COPIES_PER_TRIAL))
        streaming = !streaming;

    uint64_t began = __rdtsc();
    if (streaming)
        stream(to, from, bytes, 0);
    else
        engine_copy(to, from, bytes);
    note_cost(costs, streaming, (double)(__rdtsc() - began) / (double)bytes);
}
#endif

/* On AMD's Zen 3, the instruction that memcpy uses is 15 times slower if the target is 1 to 31 bytes
 * further into its page than the source. That is just where malloc puts two arrays in a row. */
void engine_copy(void *to, const void *from, size_t bytes)
{
#ifdef __x86_64__
    uintptr_t ahead = (uintptr_t)to - (uintptr_t)from;
    if ((ahead - 1) % 4096 < 31 && ahead >= bytes && bytes > 2048 && __builtin_cpu_supports("avx2")) {
        copy_by_vectors(to, from, bytes);
        return;
    }
#endif
    memmove(to, from, bytes);
}

/* Copies one piece of the caller's input to a slot, for other ranks to read. */
void copy_in(struct comm *comm, const struct op *op, void *to, const void *from, size_t bytes)
{
#ifdef __x86_64__
    if (bytes >= TIMED_FROM_BYTES && __builtin_cpu_supports("avx2")) {
        copy_the_cheaper_way(&comm->copy_costs[op->kind], to, from, bytes);
        return;
    }
#endif
    (void)comm, (void)op;
    engine_copy(to, from, bytes);
}

/* Copies one piece of a result that has `whole` bytes in all. `soon`, if not 0, is the address of
 * as many bytes that will be read next: fetching them now keeps memory busy in both directions. */
void copy_out(void *to, const void *from, size_t bytes, size_t whole, uintptr_t soon)
{
#ifdef __x86_64__
    if (whole >= STREAM_FROM_BYTES && bytes >= 1024 && __builtin_cpu_supports("avx2")) {
        stream(to, from, bytes, soon);
        return;
    }
#endif
    (void)whole, (void)soon;
    engine_copy(to, from, bytes);
}
