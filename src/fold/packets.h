/* The GPU's fold of aligned memory, 16 bytes at a time. This file is CUDA C++.
 *
 * A GPU reaches its memory's speed only with megabytes on their way at once. So each thread asks
 * for several packets before it looks at the first. It takes them in the order in which it folds:
 * its first packet of each row, then its second of each row, and so on. That keeps as many in
 * flight for one row as for a hundred. */
#ifndef PYNCCL_FOLD_PACKETS_H
#define PYNCCL_FOLD_PACKETS_H

#include "elements.h"

enum { PACKET_BYTES = 16, IN_FLIGHT = 4 };

/* A thread's place in that order. */
struct cursor {
    unsigned long long column; /* bytes from the start of a row */
    int row;

    __device__ unsigned long long offset(const fold_job &job) const
    {
        return row * job.stride + column;
    }

    __device__ void advance(const fold_job &job, unsigned long long step)
    {
        if (++row == job.n)
            row = 0, column += step;
    }
};

#define UNROLLED _Pragma("unroll")
#define EACH_LANE UNROLLED for (int lane = 0; lane < LANES; lane++)

/* The running totals of one packet, for each type. The operation is looked at once for the whole
 * packet, and all threads take the same branch. A loop for every type and operation would spare
 * even that, but the driver would take ten times as long to compile it at `init`. */
#define COMBINE_PACKET(T, OP)                                                                 \
    case OP: EACH_LANE of[lane] = T##_combine(OP, of[lane], terms[lane]); break;

#define FINISH_PACKET(T, OP)                                                                  \
    case OP:                                                                                  \
        EACH_LANE done.of[lane] = OP == FOLD_AVG ? T##_average(of[lane], shrunk[lane], n)     \
                                                 : T##_finish(OP, of[lane], n, scale);        \
        break;

#define DEFINE_TOTALS(T, OPS, FINISHING)                                                      \
    struct T##_totals {                                                                       \
        enum { LANES = PACKET_BYTES / sizeof(T##_stored) };                                   \
        union packet { uint4 whole; T##_stored lanes[LANES]; };                               \
        T##_wide of[LANES], shrunk[LANES];                                                    \
                                                                                              \
        __device__ void add(int op, bool averaging, int row, uint4 whole)                     \
        {                                                                                     \
            const packet x = {whole};                                                         \
            T##_wide terms[LANES];                                                            \
            EACH_LANE terms[lane] = T##_load(x.lanes[lane]);                                  \
            switch (row ? op : FOLD_OPS) {                                                    \
                OPS(COMBINE_PACKET, T)                                                        \
            default: EACH_LANE of[lane] = terms[lane]; /* the first row */                    \
            }                                                                                 \
            if (averaging)                                                                    \
                EACH_LANE shrunk[lane] = T##_add_shrunk(row ? shrunk[lane] : T##_wide{}, terms[lane]); \
        }                                                                                     \
                                                                                              \
        __device__ uint4 result(int op, int n, double scale) const                            \
        {                                                                                     \
            T##_totals done = *this;                                                          \
            switch (op) { FINISHING(FINISH_PACKET, T) }                                       \
            packet x;                                                                         \
            EACH_LANE x.lanes[lane] = T##_store(done.of[lane]);                               \
            return x.whole;                                                                   \
        }                                                                                     \
    };

/* Four bools in a word. Adding 0x7f to a byte's lower bits carries into its top bit if any is set. */
DEFINE_INTEGER(BOOLS, unsigned, unsigned, (((x & 0x7f7f7f7f) + 0x7f7f7f7f | x) >> 7) & 0x01010101, x)
enum { FOLD_BOOLS = FOLD_BOOL };

/* What may be done to a type's totals before they are stored. */
#define NO_OPS(X, T)
#define KEY_OPS(X, T) X(T, FOLD_MAX_KEY) X(T, FOLD_MIN_KEY) X(T, FOLD_FROM_KEY)
#define SCALING_OPS(X, T) X(T, FOLD_AVG) X(T, FOLD_SCALE)
#define WIDE_SCALING_OPS(X, T) SCALING_OPS(X, T) X(T, FOLD_DOUBLE)

/* A bitwise operation does not care where elements end, so U32 serves all integers. */
#define COMBINING_FLOAT_OPS(X, T) NUMBER_OPS(X, T) X(T, FOLD_MAXIMUM) X(T, FOLD_MINIMUM)
#define EACH_PACKET_LOOP(X)                                                                   \
    X(BOOLS, BITWISE_OPS, NO_OPS)                                                             \
    X(I8, SIGNED_OPS, NO_OPS) X(I16, SIGNED_OPS, NO_OPS)                                      \
    X(I32, SIGNED_OPS, NO_OPS) X(I64, SIGNED_OPS, NO_OPS)                                     \
    X(U8, NUMBER_OPS, NO_OPS) X(U16, NUMBER_OPS, NO_OPS)                                      \
    X(U32, UNSIGNED_OPS, KEY_OPS) X(U64, NUMBER_OPS, KEY_OPS)                                 \
    X(E4M3, COMBINING_FLOAT_OPS, SCALING_OPS) X(E5M2, COMBINING_FLOAT_OPS, SCALING_OPS)       \
    X(F16, COMBINING_FLOAT_OPS, SCALING_OPS) X(BF16, COMBINING_FLOAT_OPS, WIDE_SCALING_OPS)   \
    X(F32, COMBINING_FLOAT_OPS, WIDE_SCALING_OPS) X(F64, COMBINING_FLOAT_OPS, WIDE_SCALING_OPS) \
    X(C64, COMPLEX_OPS, NO_OPS) X(C128, COMPLEX_OPS, NO_OPS)
EACH_PACKET_LOOP(DEFINE_TOTALS)

FOLD_INLINE int combining_op(const fold_job &job)
{
    if (job.type == FOLD_BOOL)
        return job.op == FOLD_MAX ? FOLD_OR : job.op == FOLD_MIN ? FOLD_AND : job.op;
    return job.op == FOLD_AVG || job.op == FOLD_SCALE ? FOLD_SUM : job.op;
}

FOLD_INLINE bool differ(uint4 a, uint4 b) { return (a.x ^ b.x) | (a.y ^ b.y) | (a.z ^ b.z) | (a.w ^ b.w); }

/* Folds the packets at first, first + step, ... below `end`, which all count bytes. A thread writes
 * only what it has read already, so `out` may be one of the rows. */
template <class Totals, bool BOOLS>
FOLD_INLINE void fold_packets_as(const fold_job &job, unsigned long long first,
                                 unsigned long long step, unsigned long long end)
{
    const int combine = combining_op(job);
    Totals totals;
    uint4 queue[IN_FLIGHT];
    cursor ahead = {first, 0}, at = ahead;

    KEEP_ROLLED
    while (at.column < end) {
        UNROLLED
        for (int i = 0; i < IN_FLIGHT; i++, ahead.advance(job, step))
            if (ahead.column < end)
                queue[i] = *(const uint4 *)(job.rows + ahead.offset(job));

        KEEP_ROLLED
        for (int i = 0; i < IN_FLIGHT && at.column < end; i++, at.advance(job, step)) {
            const uint4 packet = queue[0];
            UNROLLED /* the queue moves up, because registers cannot be indexed */
            for (int j = 1; j < IN_FLIGHT; j++)
                queue[j - 1] = queue[j];
            totals.add(combine, job.op == FOLD_AVG, at.row, packet);
            if (!job.prefixes && at.row != job.n - 1)
                continue;
            const uint4 result = totals.result(job.op, at.row + 1, job.scale);
            /* The pass after NCCL's bool reduction nearly always finds 0 and 1, and only reads. */
            if (!(BOOLS && job.n == 1 && job.out == job.rows) || differ(result, packet))
                *(uint4 *)(job.out + (job.prefixes ? at.offset(job) : at.column)) = result;
        }
    }
}

FOLD_INLINE void fold_packets(const fold_job &job, unsigned long long first,
                              unsigned long long step, unsigned long long end)
{
#define FOLD_PACKETS(T, OPS, FINISHING)                                                       \
    case FOLD_##T: return fold_packets_as<T##_totals, FOLD_##T == FOLD_BOOLS>(job, first, step, end);
    bool bitwise = job.op == FOLD_AND || job.op == FOLD_OR || job.op == FOLD_XOR;
    switch (bitwise && job.type != FOLD_BOOL ? FOLD_U32 : loop_type(job.type, job.op)) {
        EACH_PACKET_LOOP(FOLD_PACKETS)
    }
}

#endif
