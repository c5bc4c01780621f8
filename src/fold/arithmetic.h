/* The fold's arithmetic, written once for the CPU and the GPU.
 *
 * It includes no header, so that it compiles as C11 and as CUDA C++ without a CUDA toolkit.
 * Both builds forbid fused multiply-add, which would round differently.
 *
 * Each type T has a form in memory (T_stored), a form to accumulate in (T_wide), and
 *     T_load(stored)   T_combine(op, wide, wide)   T_finish(op, wide, n, scale)   T_store(wide)
 * An average whose sum may overflow also needs
 *     T_overflowed(total)   T_add_shrunk(shrunk, term)   T_average(total, shrunk, n)
 * The conversions have no branches, only selections, so that compilers can vectorize them. */
#ifndef PYNCCL_FOLD_ARITHMETIC_H
#define PYNCCL_FOLD_ARITHMETIC_H

#include "job.h"

#ifdef __CUDACC__
#define FOLD_INLINE static __device__ __forceinline__
FOLD_INLINE unsigned bits_of(float value) { return __float_as_uint(value); }
FOLD_INLINE float float_of(unsigned bits) { return __uint_as_float(bits); }
#else
#define FOLD_INLINE static inline __attribute__((always_inline))
union float_bits { float value; unsigned bits; };
FOLD_INLINE unsigned bits_of(float value) { return (union float_bits){.value = value}.bits; }
FOLD_INLINE float float_of(unsigned bits) { return (union float_bits){.bits = bits}.value; }
#endif

#define F32_INFINITY 0x7f800000u
#define F32_NAN 0x7fc00000u
#define F64_INFINITY 0x7ff0000000000000ull
#define F32_LARGEST 3.40282346638528859812e38f
#define F64_LARGEST 1.79769313486231570815e308
#define BF16_LARGEST 3.38953138925153547590e38f

/* `yes` if the condition holds, else `no`. A plain ?: lets the compiler move the float
 * arithmetic behind one side into a branch, and then it cannot vectorize a CPU's loop. */
FOLD_INLINE unsigned pick(int condition, unsigned yes, unsigned no)
{
#ifdef __CUDACC__
    return condition ? yes : no;
#else
    unsigned mask = 0u - (unsigned)condition;
    return (yes & mask) | (no & ~mask);
#endif
}

/* ---- Floats with E exponent bits and M mantissa bits: float16 and the two fp8 kinds. ----
 * e4m3 has no infinity: its top exponent holds ordinary numbers, and only all-ones is NaN. */

FOLD_INLINE float widen(unsigned code, int E, int M, int has_infinity)
{
    const unsigned bias = (1u << (E - 1)) - 1, all_ones = (1u << (E + M)) - 1;
    const unsigned top_exponent = all_ones >> M << M;

#ifdef __CUDACC__
    /* Laid into a float32 as they are, the fields give a number that is too small by a fixed power
     * of two, and often subnormal. A GPU multiplies those at full speed, which a CPU does not. */
    const unsigned fields = 1u << 31 | all_ones << (23 - M);
    float value = float_of((int)(code << (31 - E - M)) >> (8 - E) & fields) * float_of((254 - bias) << 23);
    const unsigned special = ((has_infinity ? top_exponent : all_ones) << (23 - M)) + ((127 - bias) << 23);
    return fabsf(value) < float_of(special) ? value : float_of(bits_of(value) | F32_INFINITY);
#else
    unsigned sign = code >> (E + M) << 31, magnitude = code & all_ones;
    unsigned normal = (magnitude << (23 - M)) + ((127 - bias) << 23);
    /* A subnormal is its mantissa times the format's smallest step. */
    unsigned subnormal = bits_of((float)(int)magnitude * float_of((128 - bias - M) << 23));
    unsigned bits = pick(magnitude < (1u << M), subnormal, normal);
    if (has_infinity)
        bits = pick(magnitude >= top_exponent, normal | F32_INFINITY, bits);
    else
        bits = pick(magnitude == all_ones, F32_NAN, bits);
    return float_of(sign | bits);
#endif
}

/* Rounds to nearest, ties to even. Too large a number becomes infinity, or NaN in e4m3. */
FOLD_INLINE unsigned narrow(float value, int E, int M, int has_infinity)
{
    const unsigned bias = (1u << (E - 1)) - 1, all_ones = (1u << (E + M)) - 1;
    const unsigned overflow = has_infinity ? all_ones >> M << M : all_ones;
    const int dropped = 23 - M;
    unsigned sign = bits_of(value) >> 31 << (E + M), magnitude = bits_of(value) & 0x7fffffffu;

    /* Add just under half a step, and one more if the kept part is odd. A carry out of the
     * mantissa raises the exponent, as it should. */
    unsigned rounded = magnitude + (1u << (dropped - 1)) - 1 + (magnitude >> dropped & 1);
    unsigned normal = (rounded - ((127 - bias) << 23)) >> dropped;
    /* For subnormals let the hardware round: add a number whose last bit is worth one step. */
    const unsigned anchor = (128 - bias + dropped) << 23;
    unsigned subnormal = bits_of(float_of(magnitude) + float_of(anchor)) - anchor;

    unsigned code = pick(magnitude < (128 - bias) << 23, subnormal, normal);
    code = code > overflow ? overflow : code;
    return sign | pick(magnitude > F32_INFINITY, overflow | 1u << (M - 1), code);
}

/* bfloat16 is the upper half of a float32. */
FOLD_INLINE unsigned narrow_bf16(float value)
{
    unsigned bits = bits_of(value);
    unsigned rounded = bits + 0x7fffu + (bits >> 16 & 1);
    return pick((bits & 0x7fffffffu) > F32_INFINITY, bits | F32_NAN, rounded) >> 16;
}

/* ---- Keys: NCCL's maximum of floats skips NaN, so it is given integers instead. ----
 * With the sign bit set in positive floats and all bits flipped in negative ones, the bits sort as
 * the floats do. NaN gets the largest key for a maximum and the smallest for a minimum, so it wins.
 * Both of those turn back into a NaN. */
#define DEFINE_KEYS(NAME, BITS, INFINITY_BITS)                                                \
    FOLD_INLINE BITS NAME(int op, BITS x)                                                     \
    {                                                                                         \
        const BITS ones = ~(BITS)0, sign = ~(ones >> 1);                                      \
        if (op == FOLD_FROM_KEY)                                                              \
            return x ^ (x & sign ? sign : ones);                                              \
        if (op != FOLD_MAX_KEY && op != FOLD_MIN_KEY)                                         \
            return x;                                                                         \
        if ((x & ~sign) > INFINITY_BITS)                                                      \
            return op == FOLD_MAX_KEY ? ones : 0;                                             \
        return x ^ (x & sign ? ones : sign);                                                  \
    }
DEFINE_KEYS(keyed32, unsigned, F32_INFINITY)
DEFINE_KEYS(keyed64, unsigned long long, F64_INFINITY)

/* ---- The types. `op` is a constant wherever speed matters, so each switch folds away. ---- */

#define DEFINE_FORMS(T, STORED, WIDE, LOAD, STORE)                                            \
    typedef STORED T##_stored;                                                                \
    typedef WIDE T##_wide;                                                                    \
    FOLD_INLINE WIDE T##_load(STORED x) { return LOAD; }                                      \
    FOLD_INLINE STORED T##_store(WIDE x) { return STORE; }

#define WITHOUT_AVERAGE(T, FINISH)                                                            \
    FOLD_INLINE int T##_overflowed(T##_wide total) { return (void)total, 0; }                 \
    FOLD_INLINE T##_wide T##_add_shrunk(T##_wide shrunk, T##_wide x) { return (void)x, shrunk; } \
    FOLD_INLINE T##_wide T##_average(T##_wide total, T##_wide shrunk, int n)                  \
    {                                                                                         \
        return (void)shrunk, (void)n, total;                                                  \
    }                                                                                         \
    FOLD_INLINE T##_wide T##_finish(int op, T##_wide x, int n, double scale)                  \
    {                                                                                         \
        (void)op, (void)n, (void)scale;                                                       \
        return FINISH;                                                                        \
    }

/* Sums and products wrap. They run in an unsigned type, because signed overflow is undefined. */
#define DEFINE_INTEGER(T, TYPE, UNSIGNED, LOAD, FINISH)                                       \
    DEFINE_FORMS(T, TYPE, TYPE, LOAD, x)                                                      \
    WITHOUT_AVERAGE(T, FINISH)                                                                \
    FOLD_INLINE TYPE T##_combine(int op, TYPE a, TYPE b)                                      \
    {                                                                                         \
        switch (op) {                                                                         \
        case FOLD_PROD: return (TYPE)((UNSIGNED)a * (UNSIGNED)b);                             \
        case FOLD_MAX: return a > b ? a : b;                                                  \
        case FOLD_MIN: return a < b ? a : b;                                                  \
        case FOLD_AND: return a & b;                                                          \
        case FOLD_OR: return a | b;                                                           \
        case FOLD_XOR: return a ^ b;                                                          \
        default: return (TYPE)((UNSIGNED)a + (UNSIGNED)b);                                    \
        }                                                                                     \
    }

/* A sum can overflow where the average does not. So an average keeps a second, shrunk sum, of terms
 * that are 2^32 times smaller, and uses that where the first is not finite. float16 and fp8 are too
 * small to overflow a float32, and need none. */
#define SHRINKING 4294967296.0f

/* Only a NaN differs from itself. */
#define DEFINE_FLOAT(T, STORED, WIDE, LOAD, STORE, LARGEST)                                   \
    DEFINE_FORMS(T, STORED, WIDE, LOAD, STORE)                                                \
    FOLD_INLINE WIDE T##_combine(int op, WIDE a, WIDE b)                                      \
    {                                                                                         \
        switch (op) {                                                                         \
        case FOLD_PROD: return a * b;                                                         \
        case FOLD_MAX: return ((a >= b) | (b != b)) ? a : b;                                  \
        case FOLD_MIN: return ((a <= b) | (b != b)) ? a : b;                                  \
        case FOLD_MAXIMUM: return ((a >= b) | (a != a)) ? a : b;                              \
        case FOLD_MINIMUM: return ((a <= b) | (a != a)) ? a : b;                              \
        default: return a + b;                                                                \
        }                                                                                     \
    }                                                                                         \
    FOLD_INLINE int T##_overflowed(WIDE total)                                                \
    {                                                                                         \
        return LARGEST > SHRINKING && total - total != 0; /* inf - inf is NaN */              \
    }                                                                                         \
    FOLD_INLINE WIDE T##_add_shrunk(WIDE shrunk, WIDE x) { return shrunk + x * (1 / SHRINKING); } \
    FOLD_INLINE WIDE T##_average(WIDE total, WIDE shrunk, int n)                              \
    {                                                                                         \
        const int overflowed = T##_overflowed(total);                                         \
        return (overflowed ? shrunk : total) / (WIDE)n * (overflowed ? SHRINKING : 1);        \
    }                                                                                         \
    FOLD_INLINE WIDE T##_finish(int op, WIDE x, int n, double scale)                          \
    {                                                                                         \
        const WIDE most = LARGEST / 2;                                                        \
        switch (op) {                                                                         \
        case FOLD_AVG: return x / (WIDE)n;                                                    \
        case FOLD_SCALE: return x * (WIDE)scale;                                              \
        case FOLD_DOUBLE:                                                                     \
            return T##_overflowed(x) ? x : 2 * (x > most ? most : x < -most ? -most : x);     \
        default: return x;                                                                    \
        }                                                                                     \
    }

/* GCC 12's vectorizer recognizes a complex product and fuses it, even under -ffp-contract=off.
 * It cannot fuse what has to pass through memory. */
#ifdef __CUDACC__
#define UNFUSED
#else
#define UNFUSED volatile
#endif

/* Products only: a complex sum or average is that of twice as many reals. */
#define DEFINE_COMPLEX(T, REAL)                                                               \
    struct T##_parts { REAL re, im; };                                                        \
    DEFINE_FORMS(T, struct T##_parts, struct T##_parts, x, x)                                 \
    WITHOUT_AVERAGE(T, x)                                                                     \
    FOLD_INLINE T##_wide T##_combine(int op, T##_wide a, T##_wide b)                          \
    {                                                                                         \
        UNFUSED REAL re_re = a.re * b.re, im_im = a.im * b.im;                                \
        UNFUSED REAL re_im = a.re * b.im, im_re = a.im * b.re;                                \
        T##_wide product = {re_re - im_im, re_im + im_re};                                    \
        (void)op;                                                                             \
        return product;                                                                       \
    }

DEFINE_INTEGER(BOOL, unsigned char, unsigned, x != 0, x)
DEFINE_INTEGER(I8, signed char, unsigned, x, x)
DEFINE_INTEGER(U8, unsigned char, unsigned, x, x)
DEFINE_INTEGER(I16, short, unsigned, x, x)
DEFINE_INTEGER(U16, unsigned short, unsigned, x, x)
DEFINE_INTEGER(I32, int, unsigned, x, x)
DEFINE_INTEGER(U32, unsigned, unsigned, x, keyed32(op, x))
DEFINE_INTEGER(I64, long long, unsigned long long, x, x)
DEFINE_INTEGER(U64, unsigned long long, unsigned long long, x, keyed64(op, x))
DEFINE_FLOAT(E4M3, unsigned char, float, widen(x, 4, 3, 0), (unsigned char)narrow(x, 4, 3, 0), 448.0f)
DEFINE_FLOAT(E5M2, unsigned char, float, widen(x, 5, 2, 1), (unsigned char)narrow(x, 5, 2, 1), 57344.0f)
DEFINE_FLOAT(F16, unsigned short, float, widen(x, 5, 10, 1), (unsigned short)narrow(x, 5, 10, 1), 65504.0f)
DEFINE_FLOAT(BF16, unsigned short, float, float_of((unsigned)x << 16), (unsigned short)narrow_bf16(x), BF16_LARGEST)
DEFINE_FLOAT(F32, float, float, x, x, F32_LARGEST)
DEFINE_FLOAT(F64, double, double, x, x, F64_LARGEST)
DEFINE_COMPLEX(C64, float)
DEFINE_COMPLEX(C128, double)

#define EACH_INTEGER(X) X(I8) X(U8) X(I16) X(U16) X(I32) X(U32) X(I64) X(U64)
#define EACH_FLOAT(X) X(E4M3) X(E5M2) X(F16) X(BF16) X(F32) X(F64)
#define EACH_TYPE(X) X(BOOL) EACH_INTEGER(X) EACH_FLOAT(X) X(C64) X(C128)

FOLD_INLINE int element_bytes(int type)
{
#define SIZE_IF_IT_IS(T) type == FOLD_##T ? (int)sizeof(T##_stored) :
    return EACH_TYPE(SIZE_IF_IT_IS) 0;
}

/* The operations that each kind of type has loops for on a CPU. Signed sums, products and bitwise
 * operations give the same bits as unsigned ones, and borrow their loops. */
#define SIGNED_OPS(X, T) X(T, FOLD_MAX) X(T, FOLD_MIN)
#define BITWISE_OPS(X, T) X(T, FOLD_AND) X(T, FOLD_OR) X(T, FOLD_XOR)
#define NUMBER_OPS(X, T) X(T, FOLD_SUM) X(T, FOLD_PROD) SIGNED_OPS(X, T)
#define BOOL_OPS(X, T) SIGNED_OPS(X, T) BITWISE_OPS(X, T)
#define UNSIGNED_OPS(X, T) NUMBER_OPS(X, T) BITWISE_OPS(X, T)
#define FLOAT_OPS(X, T)                                                                       \
    NUMBER_OPS(X, T) X(T, FOLD_AVG) X(T, FOLD_SCALE) X(T, FOLD_MAXIMUM) X(T, FOLD_MINIMUM)
#define COMPLEX_OPS(X, T) X(T, FOLD_PROD)

/* The type whose loops serve `type` for this operation. */
FOLD_INLINE int loop_type(int type, int op)
{
    if (op == FOLD_MAX || op == FOLD_MIN)
        return type;
    switch (type) {
    case FOLD_I8: return FOLD_U8;
    case FOLD_I16: return FOLD_U16;
    case FOLD_I32: return FOLD_U32;
    case FOLD_I64: return FOLD_U64;
    default: return type;
    }
}

#endif
