/* One GPU thread's share of a strided_job. It is plain C, so a CPU can run the kernel's own code. */
#ifndef PYNCCL_STRIDED_UNITS_H
#define PYNCCL_STRIDED_UNITS_H

#include "job.h"

#ifdef __CUDACC__
typedef uint4 sixteen_bytes;
#define ROLLED _Pragma("unroll 1")
#define UNROLLED _Pragma("unroll") /* which keeps the small arrays below in registers */
#else
typedef struct { _Alignas(16) unsigned words[4]; } sixteen_bytes;
#define ROLLED
#define UNROLLED
#endif

#define EACH_IN_FLIGHT(u) UNROLLED for (int u = 0; u < STRIDED_IN_FLIGHT; u++)

#define COPY_UNITS(Unit)                                                \
    case sizeof(Unit): {                                                \
        Unit values[STRIDED_IN_FLIGHT];                                 \
        EACH_IN_FLIGHT(u)                                               \
            values[u] = *(const Unit *)(box.from + (long long)from[u]); \
        EACH_IN_FLIGHT(u)                                               \
            if (unit + u * step < units)                                \
                *(Unit *)(box.to + (long long)to[u]) = values[u];       \
        break;                                                          \
    }

/* Copies units first, first + step, first + 2 * step, ... of one box. */
STRIDED_INLINE void strided_copy_units(const struct strided_job *job, unsigned number,
                                       unsigned long long first, unsigned long long step)
{
    const struct strided_box box = job->boxes[number];
    const unsigned long long units = strided_units(job, number);
    ROLLED
    for (unsigned long long unit = first; unit < units; unit += STRIDED_IN_FLIGHT * step) {
        /* A unit's number has a digit for the run and one for each axis. Past the end of the box,
         * the first unit is loaded again and not stored, so the loads need no branch. */
        unsigned long long rest[STRIDED_IN_FLIGHT], to[STRIDED_IN_FLIGHT], from[STRIDED_IN_FLIGHT];
        EACH_IN_FLIGHT(u) {
            rest[u] = unit + u * step < units ? unit + u * step : unit;
            to[u] = from[u] = 0;
        }
        struct strided_axis axis = {box.run, box.width, box.width};
        ROLLED
        for (unsigned k = 0; k < box.rank; k++) {
            EACH_IN_FLIGHT(u) {
                unsigned long long higher = rest[u] / axis.length;
                unsigned long long digit = rest[u] - higher * axis.length;
                to[u] += digit * axis.to;
                from[u] += digit * axis.from;
                rest[u] = higher;
            }
            axis = job->axes[box.first + k];
        }
        EACH_IN_FLIGHT(u) { /* the last digit needs no division */
            to[u] += rest[u] * axis.to;
            from[u] += rest[u] * axis.from;
        }
        switch (box.width) {
            COPY_UNITS(sixteen_bytes)
            COPY_UNITS(unsigned long long)
            COPY_UNITS(unsigned)
            COPY_UNITS(unsigned short)
            COPY_UNITS(unsigned char)
        }
    }
}

#endif
