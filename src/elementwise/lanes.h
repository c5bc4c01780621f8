/* One GPU thread's share of an elementwise job. It is plain C, so a CPU can run the kernel's own code.
 *
 * A thread takes a few elements at a time, its lanes. It loads them into their type's form, operates
 * on that, and stores them. Each of the three looks at the job once for all lanes, and all threads
 * take the same branch. A loop for each pair of types would take the driver long to compile. */
#ifndef PYNCCL_ELEMENTWISE_LANES_H
#define PYNCCL_ELEMENTWISE_LANES_H

#include "../fold/elements.h"
#include "casts.h"
#include "job.h"

#ifdef __CUDACC__
#define IN_REGISTERS _Pragma("unroll") /* which cannot be indexed */
#else
#define IN_REGISTERS
#endif
#define EACH_LANE IN_REGISTERS for (int lane = 0; lane < ELEMENTWISE_LANES; lane++)

/* A value in any form. Its type says which. Unions would keep it out of a GPU's registers. */
typedef unsigned long long held;

#ifdef __CUDACC__
FOLD_INLINE held hold_double(double x) { return __double_as_longlong(x); }
FOLD_INLINE double as_double(held x) { return __longlong_as_double(x); }
#else
union double_bits { double value; held bits; };
FOLD_INLINE held hold_double(double x) { return (union double_bits){.value = x}.bits; }
FOLD_INLINE double as_double(held x) { return (union double_bits){.bits = x}.value; }
#endif
FOLD_INLINE held hold_float(float x) { return bits_of(x); }
FOLD_INLINE float as_float(held x) { return float_of((unsigned)x); }
FOLD_INLINE held hold_signed(signed_form x) { return (held)x; }
FOLD_INLINE signed_form as_signed(held x) { return (signed_form)x; }
FOLD_INLINE held hold_unsigned(unsigned_form x) { return x; }
FOLD_INLINE unsigned_form as_unsigned(held x) { return x; }

enum form { FORM_signed, FORM_unsigned, FORM_float, FORM_double };

FOLD_INLINE enum form form_of(int type)
{
#define FORM_IF_IT_IS(type, T, FORM) type == FOLD_##T ? FORM_##FORM :
    return EACH_REAL(FORM_IF_IT_IS, type) FORM_signed;
}

FOLD_INLINE void load_lanes(held *x, int type, const char *from, const unsigned long long *at)
{
#define LOAD(unused, T, FORM)                                                                 \
    case FOLD_##T: EACH_LANE x[lane] = hold_##FORM(T##_load(((const T##_stored *)from)[at[lane]])); break;
    switch (type) { EACH_REAL(LOAD, ) }
}

/* Integers are unsigned here, because signed overflow is undefined. The bits are the same. */
FOLD_INLINE void operate_on_lanes(held *x, enum form form, int op, const held *y)
{
#define OPERATE(FORM, OP, OPERATOR)                                                           \
    case OP: EACH_LANE x[lane] = hold_##FORM(as_##FORM(x[lane]) OPERATOR as_##FORM(y[lane])); break;
    if (form == FORM_float)
        switch (op) { EACH_FLOAT_OPERATOR(OPERATE, float) }
    else if (form == FORM_double)
        switch (op) { EACH_FLOAT_OPERATOR(OPERATE, double) }
    else
        switch (op) { EACH_INTEGER_OPERATOR(OPERATE, unsigned) }
}

/* Leaves in each lane the bits that are to be stored. */
FOLD_INLINE void cast_lanes(held *x, enum form form, int type)
{
#define CAST_LANES(HOLD, T)                                                                   \
    switch (form) {                                                                           \
    case FORM_signed: EACH_LANE x[lane] = HOLD(T##_from_signed(as_signed(x[lane]))); break;   \
    case FORM_unsigned: EACH_LANE x[lane] = HOLD(T##_from_unsigned(as_unsigned(x[lane]))); break; \
    case FORM_float: EACH_LANE x[lane] = HOLD(T##_from_float(as_float(x[lane]))); break;      \
    case FORM_double: EACH_LANE x[lane] = HOLD(T##_from_double(as_double(x[lane]))); break;   \
    }
#define CAST_TO_PLAIN(unused, T, FORM) case FOLD_##T: CAST_LANES(hold_##FORM, T) return;
#define CAST_TO_NARROW(unused, T, FORM) case FOLD_##T: EACH_LANE x[lane] = T##_store(as_float(x[lane])); return;
    switch (type) { EACH_PLAIN(CAST_TO_PLAIN, ) }
    CAST_LANES(hold_float, ODD)
    switch (type) { EACH_NARROW(CAST_TO_NARROW, ) }
}

/* Does elements first, first + step, first + 2 * step, ... */
FOLD_INLINE void run_lanes(struct elementwise_job job, unsigned long long first, unsigned long long step)
{
    const enum form form = form_of(job.in_type);
    const int bytes = element_bytes(job.out_type);
    KEEP_ROLLED
    for (unsigned long long i = first; i < job.count; i += ELEMENTWISE_LANES * step) {
        /* Past the end, a lane loads the first element again and stores nothing. */
        unsigned long long at[ELEMENTWISE_LANES];
        held x[ELEMENTWISE_LANES], y[ELEMENTWISE_LANES];
        EACH_LANE {
            at[lane] = i + lane * step < job.count ? i + lane * step : i;
            x[lane] = y[lane] = job.scalar;
        }
        if (job.in)
            load_lanes(y, job.in_type, job.in, at);
        if (job.op == CAST) {
            EACH_LANE x[lane] = y[lane];
        } else {
            load_lanes(x, job.out_type, job.out, at);
            if (form == FORM_double && job.out_type != FOLD_F64)
                EACH_LANE x[lane] = hold_double(as_float(x[lane]));
            operate_on_lanes(x, form, job.op, y);
        }
        cast_lanes(x, form, job.out_type);

#define STORE(TYPE)                                                                           \
    case sizeof(TYPE):                                                                        \
        EACH_LANE if (i + lane * step < job.count) ((TYPE *)job.out)[at[lane]] = (TYPE)x[lane]; \
        break;
        switch (bytes) { STORE(U8_stored) STORE(U16_stored) STORE(U32_stored) STORE(U64_stored) }
    }
}

#endif
