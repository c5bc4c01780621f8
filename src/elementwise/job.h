/* What an elementwise job is asked to do: `x.astype(dtype)`, or `x += y` and its kin.
 * The CPU and the GPU builds share these definitions. */
#ifndef PYNCCL_ELEMENTWISE_JOB_H
#define PYNCCL_ELEMENTWISE_JOB_H

#include "../fold/job.h"

/* pynccl/_plans/steps.py holds the same numbers. */
enum elementwise_op { CAST, ADD, SUBTRACT, MULTIPLY, DIVIDE, ELEMENTWISE_OPS };

/* Those that each kind of type has. Integers wrap, and a bool is true unless the result is 0. */
#define EACH_INTEGER_OPERATOR(X, A) X(A, ADD, +) X(A, SUBTRACT, -) X(A, MULTIPLY, *)
#define EACH_FLOAT_OPERATOR(X, A) EACH_INTEGER_OPERATOR(X, A) X(A, DIVIDE, /)

/* The one argument of the GPU kernel. Both types are of `enum fold_type`, and neither is complex.
 *
 * A cast is out[i] = in[i]. The other operations are out[i] = out[i] op in[i], where the two have
 * the same type and may be the same memory. If `in` is NULL, the scalar takes the place of in[i].
 * It is a float32 beside narrow floats, and beside any floats it may be a float64. The operation is
 * done in the scalar's type, and its result is rounded to that of `out`. */
struct elementwise_job {
    char *out;
    const char *in;
    unsigned long long count;
    unsigned long long scalar; /* its bits, in the low bytes */
    int out_type, in_type;
    int op;
};

/* A GPU thread loads this many elements before it stores any, so that their latencies overlap. */
enum { ELEMENTWISE_LANES = 4 };

#endif
