/* What a fold is asked to do. A fold combines n arrays element by element, in their order:
 * ((a0 op a1) op a2) op ...  The CPU and the GPU builds share these definitions. */
#ifndef PYNCCL_FOLD_JOB_H
#define PYNCCL_FOLD_JOB_H

/* The first twelve are NCCL's ncclDataType_t. pynccl/_plans/dtypes.py holds the same numbers. */
enum fold_type {
    FOLD_I8, FOLD_U8, FOLD_I32, FOLD_U32, FOLD_I64, FOLD_U64,
    FOLD_F16, FOLD_F32, FOLD_F64, FOLD_BF16, FOLD_E4M3, FOLD_E5M2,
    FOLD_I16, FOLD_U16, FOLD_C64, FOLD_C128,
    FOLD_BOOL, /* a uint8 that is read as 0 or 1 */
    FOLD_TYPES
};

/* The first five are NCCL's ncclRedOp_t. pynccl/_plans/ops.py holds the same numbers. */
enum fold_op {
    FOLD_SUM, FOLD_PROD,
    FOLD_MAX, FOLD_MIN,         /* skip NaN */
    FOLD_AVG,                   /* the sum, divided once; it does not overflow */
    FOLD_MAXIMUM, FOLD_MINIMUM, /* propagate NaN */
    FOLD_AND, FOLD_OR, FOLD_XOR,
    FOLD_SCALE,                 /* the sum, multiplied once by the job's scale */
    /* These are a GPU's passes over one row, before or after a reduction of NCCL's. */
    FOLD_DOUBLE,                /* twice a float, or the largest finite one if that overflows */
    FOLD_MAX_KEY, FOLD_MIN_KEY, /* a float's bits as an unsigned integer that sorts alike */
    FOLD_FROM_KEY,              /* the way back */
    FOLD_OPS
};

/* A fold of n rows that lie `stride` bytes apart: the one argument of the GPU kernel. */
struct fold_job {
    char *out;
    const char *rows;
    unsigned long long count;  /* elements in a row */
    unsigned long long stride;
    double scale;
    int n;
    int type;
    int op;
    int prefixes; /* if set, `out` has n rows too, and row k gets the fold of rows 0 to k */
};

#endif
