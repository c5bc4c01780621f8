/* Plain loops over arithmetic.h, which the compiler vectorizes once per instruction set. */
#include "fold.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "elements.h"
#include "vectors.h"

/* Running totals are kept for this many elements at a time, so that they stay in the L1 cache. */
#define BLOCK 1024

#define EACH_LOOP(X, SET)                                                                     \
    X(SET, BOOL, BOOL_OPS)                                                                    \
    X(SET, I8, SIGNED_OPS) X(SET, I16, SIGNED_OPS)                                            \
    X(SET, I32, SIGNED_OPS) X(SET, I64, SIGNED_OPS)                                           \
    X(SET, U8, UNSIGNED_OPS) X(SET, U16, UNSIGNED_OPS)                                        \
    X(SET, U32, UNSIGNED_OPS) X(SET, U64, UNSIGNED_OPS)                                       \
    X(SET, E4M3, FLOAT_OPS) X(SET, E5M2, FLOAT_OPS) X(SET, F16, FLOAT_OPS)                    \
    X(SET, BF16, FLOAT_OPS) X(SET, F32, FLOAT_OPS) X(SET, F64, FLOAT_OPS)                     \
    X(SET, C64, COMPLEX_OPS) X(SET, C128, COMPLEX_OPS)

/* Two rows need no running totals. */
#define FOLD_PAIR(T, OP)                                                                      \
    case OP:                                                                                  \
        FOR_EACH(i, count) {                                                                  \
            T##_wide total = T##_combine(OP, T##_load(a[i]), T##_load(b[i]));                 \
            out[i] = T##_store(T##_finish(OP, total, 2, scale));                              \
        }                                                                                     \
        break;

#define ADD_ROW(T, OP)                                                                        \
    case OP:                                                                                  \
        FOR_EACH(i, length) total[i] = T##_combine(OP, total[i], T##_load(row[i]));           \
        break;

/* The average of a block of two rows is stored only if no sum has overflowed, since `out` may be
 * one of them. Otherwise the block goes the way of more rows. */
#define AVERAGE_PAIR(T)                                                                       \
    {                                                                                         \
        int any = 0;                                                                          \
        for (size_t i = 0; i < length; i++) {                                                 \
            total[i] = T##_combine(FOLD_AVG, T##_load(a[start + i]), T##_load(b[start + i])); \
            any |= T##_overflowed(total[i]);                                                  \
        }                                                                                     \
        if (!any) {                                                                           \
            FOR_EACH(i, length) out[start + i] = T##_store(T##_finish(FOLD_AVG, total[i], 2, 1)); \
            continue;                                                                         \
        }                                                                                     \
    }

/* Overflow is rare, so the rows are read again for the shrunk sums only where it has happened. */
#define MEND_AVERAGES(T)                                                                      \
    {                                                                                         \
        int any = 0;                                                                          \
        for (size_t i = 0; i < length; i++)                                                   \
            any |= T##_overflowed(total[i]);                                                  \
        for (size_t i = 0; any && i < length; i++) {                                          \
            if (!T##_overflowed(total[i]))                                                    \
                continue;                                                                     \
            T##_wide shrunk = {0};                                                            \
            for (int k = 0; k < n; k++) {                                                     \
                row = (const T##_stored *)rows[k] + start;                                    \
                shrunk = T##_add_shrunk(shrunk, T##_load(row[i]));                            \
            }                                                                                 \
            total[i] = T##_average(total[i], shrunk, n);                                      \
        }                                                                                     \
    }

#define DEFINE_LOOP(SET, T, OPS)                                                              \
    TARGET_##SET static void SET##_##T(int op, void *result, const void *const *rows, int n,  \
                                       size_t count, double scale)                            \
    {                                                                                         \
        T##_stored *out = result;                                                             \
        const T##_stored *a = rows[0], *b = rows[n - 1];                                      \
        if (n == 2 && op != FOLD_AVG) {                                                       \
            switch (op) { OPS(FOLD_PAIR, T) }                                                 \
            return;                                                                           \
        }                                                                                     \
        for (size_t start = 0; start < count; start += BLOCK) {                               \
            size_t length = count - start < BLOCK ? count - start : BLOCK;                    \
            _Alignas(64) T##_wide total[BLOCK];                                               \
            if (n == 2)                                                                       \
                AVERAGE_PAIR(T)                                                               \
            const T##_stored *row = (const T##_stored *)rows[0] + start;                      \
            FOR_EACH(i, length) total[i] = T##_load(row[i]);                                  \
            for (int k = 1; k < n; k++) {                                                     \
                row = (const T##_stored *)rows[k] + start;                                    \
                switch (op) { OPS(ADD_ROW, T) }                                               \
            }                                                                                 \
            if (op == FOLD_AVG)                                                               \
                FOR_EACH(i, length) total[i] = T##_finish(FOLD_AVG, total[i], n, scale);      \
            if (op == FOLD_SCALE)                                                             \
                FOR_EACH(i, length) total[i] = T##_finish(FOLD_SCALE, total[i], n, scale);    \
            if (op == FOLD_AVG)                                                               \
                MEND_AVERAGES(T)                                                              \
            FOR_EACH(i, length) out[start + i] = T##_store(total[i]);                         \
        }                                                                                     \
    }

struct vector_code {
    const char *name;
    void (*loops[FOLD_TYPES])(int, void *, const void *const *, int, size_t, double);
};

#define LIST_LOOP(SET, T, OPS) [FOLD_##T] = SET##_##T,
#define DEFINE_VECTOR_CODE(SET)                                                               \
    EACH_LOOP(DEFINE_LOOP, SET)                                                               \
    static struct vector_code SET = {#SET, {EACH_LOOP(LIST_LOOP, SET)}};

DEFINE_VECTOR_CODE(baseline)
static const struct vector_code *chosen = &baseline;

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>

DEFINE_VECTOR_CODE(avx2)
DEFINE_VECTOR_CODE(avx512)

/* These processors convert float16 in one instruction, with the rounding of arithmetic.h. Sums
 * and averages of whole vectors use it, and the loop above does the rest. */
#define WIDEN_avx2(from) _mm256_cvtph_ps(_mm_loadu_si128((const void *)(from)))
#define WIDEN_avx512(from) _mm512_cvtph_ps(_mm256_loadu_si256((const void *)(from)))
#define NARROW_avx2(to, v) _mm_storeu_si128((void *)(to), _mm256_cvtps_ph(v, NEAREST))
#define NARROW_avx512(to, v) _mm256_storeu_si256((void *)(to), _mm512_cvtps_ph(v, NEAREST))
#define NEAREST (_MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC)

#define DEFINE_HALF_SUM(SET, VECTOR)                                                          \
    TARGET_##SET static void SET##_half(int op, void *out, const void *const *rows, int n,    \
                                        size_t count, double scale)                           \
    {                                                                                         \
        const size_t lanes = sizeof(VECTOR) / sizeof(float);                                  \
        size_t i = 0;                                                                         \
        for (; (op == FOLD_SUM || op == FOLD_AVG) && i + lanes <= count; i += lanes) {        \
            VECTOR total = WIDEN_##SET((const F16_stored *)rows[0] + i);                      \
            for (int k = 1; k < n; k++)                                                       \
                total += WIDEN_##SET((const F16_stored *)rows[k] + i);                        \
            if (op == FOLD_AVG)                                                               \
                total /= (float)n;                                                            \
            NARROW_##SET((F16_stored *)out + i, total);                                       \
        }                                                                                     \
        const void *rest[n];                                                                  \
        for (int k = 0; k < n; k++)                                                           \
            rest[k] = (const F16_stored *)rows[k] + i;                                        \
        SET##_F16(op, (F16_stored *)out + i, rest, n, count - i, scale);                      \
    }
DEFINE_HALF_SUM(avx2, __m256)
DEFINE_HALF_SUM(avx512, __m512)

__attribute__((constructor)) static void choose_vector_code(void)
{
    const char *limit = getenv("PYNCCL_VECTOR");
    __builtin_cpu_init();
    unsigned a, b, features, d;
    bool f16c = __get_cpuid(1, &a, &b, &features, &d) && features & bit_F16C;
    if ((limit && !strcmp(limit, "baseline")) || !__builtin_cpu_supports("avx2") || !f16c)
        return;
    avx2.loops[FOLD_F16] = avx2_half;
    avx512.loops[FOLD_F16] = avx512_half;
    chosen = &avx2;
    if (limit && !strcmp(limit, "avx2"))
        return;
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        chosen = &avx512;
}
#endif

const char *fold_vector_code(void) { return chosen->name; }

bool fold_supports(int type, int op)
{
#define OP_BIT(T, OP) | 1u << OP
#define LIST_OPS(SET, T, OPS) [FOLD_##T] = 0 OPS(OP_BIT, T),
    static const unsigned ops[FOLD_TYPES] = {EACH_LOOP(LIST_OPS, none)};
    return type >= 0 && type < FOLD_TYPES && op >= 0 && op < FOLD_OPS &&
           ops[loop_type(type, op)] >> op & 1;
}

size_t fold_type_size(int type) { return (size_t)element_bytes(type); }

void fold(int type, int op, void *out, const void *const *rows, int n, size_t count, double scale)
{
    chosen->loops[loop_type(type, op)](op, out, rows, n, count, scale);
}

void fold_run_job(const struct fold_job *job)
{
    if (job->prefixes) {
        fold_elements(*job, 0, 1);
        return;
    }
    const void *rows[job->n];
    for (int k = 0; k < job->n; k++) /* as integers, because the stride may lead backwards */
        rows[k] = (const void *)((uintptr_t)job->rows + k * job->stride);
    fold(job->type, job->op, job->out, rows, job->n, job->count, job->scale);
}
