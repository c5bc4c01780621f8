/* NumPy's casts, written once for the CPU and the GPU.
 *
 * Each type's values fit exactly in one of four forms: long long, unsigned long long, float and
 * double. T_load of the fold reads a value, and T_from_FORM turns it into a stored T. So 15 types
 * need 60 conversions, and not 225. */
#ifndef PYNCCL_ELEMENTWISE_CASTS_H
#define PYNCCL_ELEMENTWISE_CASTS_H

#include "../fold/arithmetic.h"

typedef long long signed_form;
typedef unsigned long long unsigned_form;
typedef float float_form;
typedef double double_form;

/* Each type, and its form. C has arithmetic of its own for the plain ones. */
#define EACH_PLAIN(X, A)                                                                      \
    X(A, BOOL, signed) X(A, I8, signed) X(A, U8, signed) X(A, I16, signed) X(A, U16, signed)  \
    X(A, I32, signed) X(A, U32, signed) X(A, I64, signed) X(A, U64, unsigned)                 \
    X(A, F32, float) X(A, F64, double)
#define EACH_NARROW(X, A) X(A, E4M3, float) X(A, E5M2, float) X(A, F16, float) X(A, BF16, float)
#define EACH_REAL(X, A) EACH_PLAIN(X, A) EACH_NARROW(X, A)

#define DEFINE_CASTS(T, FROM_INTEGER, FROM_FLOAT)                                             \
    FOLD_INLINE T##_stored T##_from_signed(signed_form x) { return (T##_stored)(FROM_INTEGER); } \
    FOLD_INLINE T##_stored T##_from_unsigned(unsigned_form x) { return (T##_stored)(FROM_INTEGER); } \
    FOLD_INLINE T##_stored T##_from_float(float x) { return (T##_stored)(FROM_FLOAT); }       \
    FOLD_INLINE T##_stored T##_from_double(double x) { return (T##_stored)(FROM_FLOAT); }

/* A float loses its fraction. If it is NaN or does not fit, C and NumPy leave the result open. Here
 * it is then the most negative integer, as on x86-64, so that all devices agree. */
#define TWO_TO_31 2147483648.0f
#define TWO_TO_63 9223372036854775808.0f
#define TRUNCATE(TYPE, x, limit) (TYPE)((((x) > -limit) & ((x) < limit)) ? (x) : -limit)
#define TO_INT32(x) TRUNCATE(int, x, TWO_TO_31)
#define TO_INT64(x) TRUNCATE(long long, x, TWO_TO_63)

DEFINE_CASTS(BOOL, x != 0, x != 0)
DEFINE_CASTS(I8, x, TO_INT32(x))
DEFINE_CASTS(U8, x, TO_INT32(x))
DEFINE_CASTS(I16, x, TO_INT32(x))
DEFINE_CASTS(U16, x, TO_INT32(x))
DEFINE_CASTS(I32, x, TO_INT32(x))
DEFINE_CASTS(I64, x, TO_INT64(x))
/* The upper half of an unsigned type is moved down into the signed range, and then back. */
DEFINE_CASTS(U32, x, TO_INT32(x - (x >= TWO_TO_31 ? TWO_TO_31 : 0)) ^ (unsigned)(x >= TWO_TO_31) << 31)
DEFINE_CASTS(U64, x, TO_INT64(x - (x >= TWO_TO_63 ? TWO_TO_63 : 0)) ^ (unsigned_form)(x >= TWO_TO_63) << 63)
DEFINE_CASTS(F32, x, x)
DEFINE_CASTS(F64, x, x)

/* ---- The way to a narrow float leads through a float32 ----
 * To round to nearest twice can be wrong: the first rounding may land on a tie of the second. So the
 * first *rounds to odd*. It drops bits, and sets the last one that it keeps if any of them was set. */

typedef float ODD_stored;

FOLD_INLINE float ODD_from_float(float x) { return x; }

FOLD_INLINE float ODD_from_double(double x)
{
    const float nearest = (float)x;
    const unsigned below = nearest < x, above = nearest > x; /* neither, if exact or NaN */
    const unsigned away_from_zero = pick(bits_of(nearest) >> 31, below, above);
    return float_of((bits_of(nearest) - away_from_zero) | below | above);
}

/* An integer of more than 53 bits first drops 11 in the same way, and then fits in a double. */
#define DROP_11_BITS(x) (((x) | (((x) & 0x7ff) + 0x7ff)) & ~0x7ffll)

FOLD_INLINE float ODD_from_signed(signed_form x)
{
    return ODD_from_double((double)(x >= -(1ll << 53) && x < 1ll << 53 ? x : DROP_11_BITS(x)));
}

FOLD_INLINE float ODD_from_unsigned(unsigned_form x)
{
    return ODD_from_double((double)(x < 1ull << 53 ? x : DROP_11_BITS(x)));
}

#endif
