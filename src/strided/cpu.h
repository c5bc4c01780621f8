/* One box of a strided copy, on a CPU. That does best with whole runs, one after another. */
#ifndef PYNCCL_STRIDED_CPU_H
#define PYNCCL_STRIDED_CPU_H

#include <string.h>

#include "job.h"

#define COPY_RUNS(bytes)                                                          \
    if (in_pairs)                                                                 \
        for (long long i = 0; i < (long long)axis.length; i++) {                  \
            memcpy(to + i * axis.to, from + i * axis.from, bytes);                \
            memcpy(to + i * axis.to + pair.to, from + i * axis.from + pair.from, bytes); \
        }                                                                         \
    else                                                                          \
        for (long long i = 0; i < (long long)axis.length; i++)                    \
            memcpy(to + i * axis.to, from + i * axis.from, bytes);                \
    break

static void copy_box(char *to, const char *from, size_t run, const struct strided_axis *axes, int rank)
{
    if (!rank) {
        memcpy(to, from, run);
        return;
    }
    const struct strided_axis axis = axes[rank - 1], pair = axes[0];
    const int in_pairs = rank == 2 && pair.length == 2; /* too short for a loop of their own */
    if (rank > 1 && !in_pairs) {
        for (long long i = 0; i < (long long)axis.length; i++)
            copy_box(to + i * axis.to, from + i * axis.from, run, axes, rank - 1);
        return;
    }
    switch (run) { /* a memcpy of constant size is one load and one store */
    case 1: COPY_RUNS(1);
    case 2: COPY_RUNS(2);
    case 4: COPY_RUNS(4);
    case 8: COPY_RUNS(8);
    case 16: COPY_RUNS(16);
    default: COPY_RUNS(run);
    }
}

#endif
