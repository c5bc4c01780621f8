/* Writing results to the caller's buffer.
 *
 * An ordinary store first reads its cache line from memory. For a result too large to stay in the
 * cache that read is wasted, and streaming stores skip it. */
#include <string.h>

#include "shared.h"

#ifdef __x86_64__
#include <immintrin.h>

#define STREAM_FROM_BYTES ((size_t)16 << 20)

__attribute__((target("avx2")))
static void stream_lines(char *to, const char *from, size_t bytes, uintptr_t soon)
{
    for (size_t i = 0; i < bytes; i += 64) {
        const __m256i *line = (const __m256i *)(from + i);
        _mm256_stream_si256((__m256i *)(to + i), _mm256_loadu_si256(line));
        _mm256_stream_si256((__m256i *)(to + i) + 1, _mm256_loadu_si256(line + 1));
        if (soon)
            _mm_prefetch((const void *)(soon + i), _MM_HINT_T1);
    }
    _mm_sfence(); /* streaming stores are not ordered with later ones */
}
#endif

/* Copies one piece of a result that has `whole` bytes in all. `soon`, if not 0, is the address of
 * as many bytes that will be read next: fetching them now keeps memory busy in both directions. */
void copy_out(void *to, const void *from, size_t bytes, size_t whole, uintptr_t soon)
{
#ifdef __x86_64__
    if (whole >= STREAM_FROM_BYTES && bytes >= 1024 && __builtin_cpu_supports("avx2")) {
        size_t head = -(uintptr_t)to % 64, lines = (bytes - head) / 64 * 64;
        memcpy(to, from, head);
        stream_lines((char *)to + head, (const char *)from + head, lines, soon);
        memcpy((char *)to + head + lines, (const char *)from + head + lines, bytes - head - lines);
        return;
    }
#endif
    (void)whole, (void)soon;
    memcpy(to, from, bytes);
}
