/* What a strided copy is asked to do. The CPU and the GPU builds share these definitions.
 *
 * It copies boxes. A box is a run of contiguous bytes, repeated along some axes, each of which has
 * one stride in the source and another in the target. That covers a column, a block of a matrix, a
 * transpose and, with no axes, a plain array. One launch takes many boxes, in no particular order,
 * so none may write what another reads or writes. */
#ifndef PYNCCL_STRIDED_JOB_H
#define PYNCCL_STRIDED_JOB_H

struct strided_axis {
    unsigned long long length;
    long long to, from; /* strides in bytes, which may be negative */
};

struct strided_box {
    char *to;
    const char *from;
    unsigned long long run;     /* in units */
    unsigned short first, rank; /* its axes are job.axes[first] and the next, innermost first */
    unsigned width;             /* of a unit: 1, 2, 4, 8 or 16 bytes. All else is a multiple. */
};

/* As many as fit in the 4 KiB that a kernel may have as arguments. */
enum { STRIDED_BOXES = 96, STRIDED_AXES = 40 };

/* The one argument of the GPU kernel. Its grid has a row of blocks for each box. */
struct strided_job {
    struct strided_box boxes[STRIDED_BOXES];
    struct strided_axis axes[STRIDED_AXES];
};

/* A GPU thread loads this many units before it stores any, so that their latencies overlap. */
enum { STRIDED_IN_FLIGHT = 4 };

#ifdef __CUDACC__
#define STRIDED_INLINE static __device__ __forceinline__
#else
#define STRIDED_INLINE static inline
#endif

STRIDED_INLINE unsigned long long strided_units(const struct strided_job *job, unsigned box)
{
    unsigned long long units = job->boxes[box].run;
#ifdef __CUDACC__
#pragma unroll 1
#endif
    for (unsigned k = 0; k < job->boxes[box].rank; k++)
        units *= job->axes[job->boxes[box].first + k].length;
    return units;
}

#endif
