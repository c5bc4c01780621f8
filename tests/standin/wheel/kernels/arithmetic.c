/* The reductions, as NCCL's kernels compute them.
 *
 * The kernels take all integers for unsigned, which makes no difference to a sum or a product. For
 * the other ops the host code puts what is needed into the op's argument. */
#include "fold/arithmetic.h"

#include "kernels.h"

size_t type_bytes(int type) { return (size_t)element_bytes(type); }

/* Flipping bits turns every comparison into an unsigned minimum: all of them for a maximum, and
 * the sign's for a signed type. The argument says which. */
#define DEFINE_UNSIGNED(T)                                                                    \
    static void combine_##T(enum op op, uint64_t argument, T *a, const T *b, size_t count)    \
    {                                                                                         \
        T flips = (T)argument;                                                                \
        for (size_t i = 0; i < count; i++)                                                    \
            a[i] = op == PRODUCT      ? (T)((uint64_t)a[i] * b[i])                            \
                   : op != MIN_OR_MAX ? (T)(a[i] + b[i])                                      \
                   : (T)(a[i] ^ flips) < (T)(b[i] ^ flips) ? a[i] : b[i];                     \
    }

DEFINE_UNSIGNED(uint8_t)
DEFINE_UNSIGNED(uint32_t)
DEFINE_UNSIGNED(uint64_t)

/* fp8 is computed in half precision, and stops at its largest number instead of overflowing. */
static float saturate(float exact, float largest)
{
    float half = F16_load(F16_store(exact));
    return half > largest ? largest : half < -largest ? -largest : half;
}

/* The argument's lowest bit is set for a maximum. Both that and the minimum skip a NaN. */
#define DEFINE_REAL(T, ROUNDED)                                                               \
    static void combine_##T(enum op op, uint64_t argument, T##_stored *a, const T##_stored *b, \
                            size_t count)                                                     \
    {                                                                                         \
        int how = op == PRODUCT ? FOLD_PROD : op != MIN_OR_MAX ? FOLD_SUM                     \
                  : argument & 1 ? FOLD_MAX : FOLD_MIN;                                       \
        for (size_t i = 0; i < count; i++) {                                                  \
            T##_wide exact = T##_combine(how, T##_load(a[i]), T##_load(b[i]));                \
            a[i] = T##_store(ROUNDED);                                                        \
        }                                                                                     \
    }

DEFINE_REAL(E4M3, saturate(exact, 448))
DEFINE_REAL(E5M2, saturate(exact, 57344))
DEFINE_REAL(F16, exact)
DEFINE_REAL(BF16, exact)
DEFINE_REAL(F32, exact)
DEFINE_REAL(F64, exact)

void reduce_into(struct reduction reduction, void *totals, const void *values, size_t count)
{
#define COMBINE(T) combine_##T(reduction.op, reduction.argument, totals, values, count); break
#define REAL_CASE(T) case FOLD_##T: COMBINE(T);
    switch (reduction.type) {
    case FOLD_I8: case FOLD_U8: COMBINE(uint8_t);
    case FOLD_I32: case FOLD_U32: COMBINE(uint32_t);
    case FOLD_I64: case FOLD_U64: COMBINE(uint64_t);
    EACH_FLOAT(REAL_CASE)
    }
}

/* An average of floats multiplies each input by 1/n, rounded to the type, before the sum. */
void scale_input(struct reduction reduction, void *values, size_t count)
{
    if (reduction.op != SCALE_THEN_SUM)
        return;
    size_t width = type_bytes(reduction.type);
    _Alignas(8) char scales[1024];
    for (size_t offset = 0; offset < sizeof scales; offset += width)
        memcpy(scales + offset, &reduction.argument, width);
    reduction.op = PRODUCT;
    for (size_t done = 0, step = sizeof scales / width; done < count; done += step)
        reduce_into(reduction, (char *)values + done * width, scales, clip(done, step, count));
}

/* An average of integers divides the wrapped sum, toward zero. */
void finish_totals(struct reduction reduction, void *totals, size_t count)
{
    if (reduction.op != SUM_THEN_DIVIDE)
        return;
    bool is_signed = reduction.argument & 1;
    uint64_t divisor = reduction.argument >> 1;
    size_t width = type_bytes(reduction.type), spare_bits = 64 - 8 * width;
    for (char *total = totals; count > 0; count--, total += width) {
        uint64_t bits = 0;
        memcpy(&bits, total, width);
        int64_t with_sign = (int64_t)(bits << spare_bits) >> spare_bits;
        bits = is_signed ? (uint64_t)(with_sign / (int64_t)divisor) : bits / divisor;
        memcpy(total, &bits, width);
    }
}
