/* NCCL's arithmetic, which is not the ordered reduction's: it rounds at every hop, in an order of
 * ranks that depends on the size of the message, and fp8 saturates. */
#include <math.h>

#include "fold/arithmetic.h"
#include "fold/fold.h"
#include "library.h"

#define BLOCK_BYTES 4096

bool is_float(int type) { return type >= FOLD_F16; }

static float load_fp8(int type, unsigned char code)
{
    return type == FOLD_E4M3 ? E4M3_load(code) : E5M2_load(code);
}

static unsigned char store_fp8(int type, float value)
{
    float largest = type == FOLD_E4M3 ? 448.0f : 57344.0f;
    value = value > largest ? largest : value < -largest ? -largest : value; /* NaN stays */
    return type == FOLD_E4M3 ? E4M3_store(value) : E5M2_store(value);
}

/* out = a op b, rounded to the type. fp8 is computed in half precision. */
static void hop(int type, int op, void *out, const void *a, const void *b, size_t count)
{
    if (type != FOLD_E4M3 && type != FOLD_E5M2) {
        fold(type, op, out, (const void *[]){a, b}, 2, count, 1.0);
        return;
    }
    for (size_t i = 0; i < count; i++) {
        float exact = F32_combine(op, load_fp8(type, ((const unsigned char *)a)[i]),
                                  load_fp8(type, ((const unsigned char *)b)[i]));
        ((unsigned char *)out)[i] = store_fp8(type, F16_load(F16_store(exact)));
    }
}

void reciprocal(int type, int n, void *scalar)
{
#define STORE_RECIPROCAL(T)                                                                   \
    case FOLD_##T: *(T##_stored *)scalar = T##_store((T##_wide)(1.0 / n)); break;
    switch (type) {
        EACH_FLOAT(STORE_RECIPROCAL)
    }
}

void premultiply(int type, void *out, const void *in, const void *scalar, size_t count)
{
    _Alignas(64) char factors[BLOCK_BYTES];
    size_t width = fold_type_size(type), block = BLOCK_BYTES / width;
    for (size_t i = 0; i < block && i < count; i++)
        memcpy(factors + i * width, scalar, width);
    for (size_t done = 0; done < count; done += block)
        hop(type, FOLD_PROD, (char *)out + done * width, (const char *)in + done * width, factors,
            count - done < block ? count - done : block);
}

/* An integer average is the wrapped sum, divided toward zero. */
static void divide(int type, void *values, int n, size_t count)
{
#define DIVIDE(T)                                                                             \
    case FOLD_##T:                                                                            \
        for (T##_stored *value = values; count > 0; count--, value++)                         \
            *value = (T##_stored)(*value / n);                                                \
        break;
    switch (type) {
        EACH_INTEGER(DIVIDE)
    }
}

/* The ring's start and direction depend only on what all ranks share, so they agree on the bits. */
void fold_like_nccl(const struct op *op, void *out, const void *const *rows, int n, size_t count)
{
    size_t width = fold_type_size(op->type), block = BLOCK_BYTES / width;
    uint64_t choice = standin_mix(op->count * width);
    int first = (int)(choice % (uint64_t)n), step = choice >> 63 ? 1 : n - 1;
    int reduction = op->sequence <= FOLD_MIN ? (int)op->sequence : FOLD_SUM;

    _Alignas(64) char total[BLOCK_BYTES]; /* `out` may be a row whose turn is still to come */
    for (size_t done = 0; done < count; done += block) {
        size_t length = count - done < block ? count - done : block, offset = done * width;
        memcpy(total, (const char *)rows[first] + offset, length * width);
        for (int hops = 1, rank = first; hops < n; hops++) {
            rank = (rank + step) % n;
            hop(op->type, reduction, total, total, (const char *)rows[rank] + offset, length);
        }
        if (op->sequence == FOLD_AVG && !is_float(op->type))
            divide(op->type, total, n, length);
        memcpy((char *)out + offset, total, length * width);
    }
}
