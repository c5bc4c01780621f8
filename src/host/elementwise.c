/* Casts and operators on a CPU stream: plain loops over src/elementwise/, which the compiler
 * vectorizes. Only plain types have loops for everything. A narrow float becomes a float32 first, or
 * is made from one last, a block at a time. */
#include <string.h>

#include "../elementwise/casts.h"
#include "../elementwise/job.h"
#include "../fold/fold.h"
#include "../fold/vectors.h"
#include "nccl_abi.h"
#include "stream.h"

enum { BLOCK = 1024 };            /* elements between two loops, which stay in the L1 cache */
enum { FOLD_ODD = FOLD_TYPES };   /* a float32 that was rounded to odd */

#define EACH_ELEMENT(i) _Pragma("GCC unroll 4") FOR_EACH(i, count)

#define CAST_LOOP(FROM, FORM, TO)                                                             \
    case FOLD_##TO:                                                                           \
        EACH_ELEMENT(i) ((TO##_stored *)out)[i] = TO##_from_##FORM(FROM##_load(in[i]));       \
        break;

/* The two small signed types get the bits of the unsigned ones, and borrow their loops. */
#define CASTS_FROM(SET, FROM, FORM)                                                           \
    TARGET_##SET static void SET##_from_##FROM(void *out, int type, const void *from, size_t count) \
    {                                                                                         \
        const FROM##_stored *in = from;                                                       \
        switch (type) {                                                                       \
        case FOLD_I8: CAST_LOOP(FROM, FORM, U8)                                               \
        case FOLD_I16: CAST_LOOP(FROM, FORM, U16)                                             \
        CAST_LOOP(FROM, FORM, I32) CAST_LOOP(FROM, FORM, U32)                                 \
        CAST_LOOP(FROM, FORM, I64) CAST_LOOP(FROM, FORM, U64)                                 \
        CAST_LOOP(FROM, FORM, F32) CAST_LOOP(FROM, FORM, F64)                                 \
        CAST_LOOP(FROM, FORM, BOOL) CAST_LOOP(FROM, FORM, ODD)                                \
        }                                                                                     \
    }

#define NARROW_CASTS(SET, T, FORM)                                                            \
    TARGET_##SET static void SET##_widen_##T(float *out, const void *in, size_t count)        \
    {                                                                                         \
        EACH_ELEMENT(i) out[i] = T##_load(((const T##_stored *)in)[i]);                       \
    }                                                                                         \
    TARGET_##SET static void SET##_narrow_##T(void *out, const float *in, size_t count)       \
    {                                                                                         \
        EACH_ELEMENT(i) ((T##_stored *)out)[i] = T##_store(in[i]);                            \
    }

/* Integers work in an unsigned type, because signed overflow is undefined. The bits are the same. */
#define IN_BOOL(x) (unsigned)BOOL_load(x)
#define IN_U8(x) (unsigned)(x)
#define IN_U16(x) (unsigned)(x)
#define IN_U32(x) (x)
#define IN_U64(x) (x)
#define IN_F32(x) (x)
#define IN_F64(x) (x)

#define OPERATOR_LOOP(T, OP, OPERATOR)                                                        \
    case OP:                                                                                  \
        if (y)                                                                                \
            EACH_ELEMENT(i) x[i] = T##_load((T##_stored)(IN_##T(x[i]) OPERATOR IN_##T(y[i]))); \
        else                                                                                  \
            EACH_ELEMENT(i) x[i] = T##_load((T##_stored)(IN_##T(x[i]) OPERATOR IN_##T(scalar))); \
        break;

#define OPERATORS_ON(SET, T, EACH_OPERATOR)                                                   \
    TARGET_##SET static void SET##_operate_##T(void *out, int op, const void *in,             \
                                               unsigned long long bits, size_t count)         \
    {                                                                                         \
        T##_stored *x = out, scalar;                                                          \
        const T##_stored *y = in;                                                             \
        memcpy(&scalar, &bits, sizeof scalar);                                                \
        switch (op) { EACH_OPERATOR(OPERATOR_LOOP, T) }                                       \
    }

#define EACH_OPERAND(X, SET)                                                                  \
    X(SET, BOOL, EACH_INTEGER_OPERATOR)                                                       \
    X(SET, U8, EACH_INTEGER_OPERATOR) X(SET, U16, EACH_INTEGER_OPERATOR)                      \
    X(SET, U32, EACH_INTEGER_OPERATOR) X(SET, U64, EACH_INTEGER_OPERATOR)                     \
    X(SET, F32, EACH_FLOAT_OPERATOR) X(SET, F64, EACH_FLOAT_OPERATOR)

/* A plain type has the first two, and a narrow one the others. */
struct loops {
    void (*cast)(void *out, int type, const void *in, size_t count);
    void (*operate)(void *out, int op, const void *in, unsigned long long scalar, size_t count);
    void (*widen)(float *out, const void *in, size_t count);
    void (*narrow)(void *out, const float *in, size_t count);
};

#define LIST_CAST(SET, T, FORM) [FOLD_##T].cast = SET##_from_##T,
#define LIST_OPERATORS(SET, T, OPERATORS) [FOLD_##T].operate = SET##_operate_##T,
#define LIST_NARROW(SET, T, FORM) [FOLD_##T].widen = SET##_widen_##T, [FOLD_##T].narrow = SET##_narrow_##T,
#define DEFINE_LOOPS(SET)                                                                     \
    EACH_PLAIN(CASTS_FROM, SET) EACH_OPERAND(OPERATORS_ON, SET) EACH_NARROW(NARROW_CASTS, SET) \
    static const struct loops SET[FOLD_TYPES] = {                                             \
        EACH_PLAIN(LIST_CAST, SET) EACH_OPERAND(LIST_OPERATORS, SET) EACH_NARROW(LIST_NARROW, SET)};

DEFINE_LOOPS(baseline)
#ifdef __x86_64__
DEFINE_LOOPS(avx2) /* these loops wait for memory, so AVX-512 would only take longer to compile */
#endif

static const struct loops *loops_of(int type)
{
#ifdef __x86_64__
    if (strcmp(fold_vector_code(), "baseline"))
        return &avx2[type];
#endif
    return &baseline[type];
}

/* `count` is at most a block, unless both types are plain. */
static void cast(void *out, int out_type, const void *in, int in_type, size_t count)
{
    const struct loops *from = loops_of(in_type), *to = loops_of(out_type);
    _Alignas(64) float between[BLOCK];
    if (from->widen && out_type == FOLD_F32) {
        from->widen(out, in, count);
    } else if (from->widen) {
        from->widen(between, in, count);
        cast(out, out_type, between, FOLD_F32, count);
    } else if (!to->narrow) {
        from->cast(out, out_type, in, count);
    } else if (in_type == FOLD_F32) {
        to->narrow(out, in, count);
    } else {
        from->cast(between, FOLD_ODD, in, count);
        to->narrow(out, between, count);
    }
}

static void run_job(const struct elementwise_job *job)
{
    const int narrow = !loops_of(job->in_type)->cast, type = narrow ? FOLD_F32 : job->in_type;
    const struct loops *loops = loops_of(loop_type(type, FOLD_SUM));
    if (job->op != CAST && type == job->out_type) {
        loops->operate(job->out, job->op, job->in, job->scalar, job->count);
        return;
    }
    if (job->op == CAST && !narrow && loops_of(job->out_type)->cast) {
        cast(job->out, job->out_type, job->in, job->in_type, job->count);
        return;
    }
    _Alignas(64) union { float floats[BLOCK]; double doubles[BLOCK]; } x, y;
    for (size_t start = 0; start < job->count; start += BLOCK) {
        const size_t count = job->count - start < BLOCK ? job->count - start : BLOCK;
        char *out = job->out + start * fold_type_size(job->out_type);
        const char *in = job->in ? job->in + start * fold_type_size(job->in_type) : NULL;
        if (job->op == CAST) {
            cast(out, job->out_type, in, job->in_type, count);
            continue;
        }
        cast(&x, type, out, job->out_type, count);
        if (in)
            cast(&y, type, in, job->in_type, count);
        loops->operate(&x, job->op, in ? &y : NULL, job->scalar, count);
        cast(out, job->out_type, &x, type, count);
    }
}

struct elementwise_task {
    struct task task;
    struct elementwise_job job;
};

static void run_task(struct task *task) { run_job(&((struct elementwise_task *)task)->job); }

EXPORT ncclResult_t pyncclHostElementwise(const struct elementwise_job *job, struct stream *stream)
{
    struct elementwise_task work = {.task.run = run_task, .job = *job};
    return stream_submit_copy(stream, &work.task, sizeof work) ? ncclSuccess : ncclSystemError;
}
