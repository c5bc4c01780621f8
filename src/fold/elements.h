/* One GPU thread's share of a fold_job. It is plain C, so a CPU can run the kernel's own code. */
#ifndef PYNCCL_FOLD_ELEMENTS_H
#define PYNCCL_FOLD_ELEMENTS_H

#include "arithmetic.h"

#ifdef __CUDACC__
#define KEEP_ROLLED _Pragma("unroll 1") /* the fold waits for memory; small code loads faster */
#else
#define KEEP_ROLLED
#endif

/* Each row is read before the same row of `out` is written, so the two may be the same memory. */
#define FOLD_ELEMENTS(T)                                                                      \
    case FOLD_##T:                                                                            \
        KEEP_ROLLED                                                                           \
        for (unsigned long long i = first; i < job.count; i += step) {                        \
            T##_stored *out = (T##_stored *)job.out + i;                                      \
            T##_wide term = T##_load(((const T##_stored *)job.rows)[i]);                      \
            T##_wide total = term, shrunk = {0};                                              \
            KEEP_ROLLED                                                                       \
            for (int k = 1;; k++) {                                                           \
                if (job.op == FOLD_AVG)                                                       \
                    shrunk = T##_add_shrunk(shrunk, term);                                    \
                if (job.prefixes || k == job.n)                                               \
                    *out = T##_store(job.op == FOLD_AVG ? T##_average(total, shrunk, k)       \
                                                        : T##_finish(job.op, total, k, job.scale)); \
                if (k == job.n)                                                               \
                    break;                                                                    \
                if (job.prefixes)                                                             \
                    out = (T##_stored *)(job.out + k * job.stride) + i;                       \
                const T##_stored *row = (const T##_stored *)(job.rows + k * job.stride);      \
                term = T##_load(row[i]);                                                      \
                total = T##_combine(job.op, total, term);                                     \
            }                                                                                 \
        }                                                                                     \
        break;

/* Folds elements first, first + step, first + 2 * step, ... */
FOLD_INLINE void fold_elements(struct fold_job job, unsigned long long first,
                               unsigned long long step)
{
    switch (job.type) {
        EACH_TYPE(FOLD_ELEMENTS)
    }
}

#endif
