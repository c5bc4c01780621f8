/* Drives the engine and the fold with no Python, so that it can run on an emulated processor.
 * The ranks are threads. It prints the fold's vector code, and exits with 0 if all is well. */
#include <math.h>
#include <pthread.h>
#include <string.h>

#include "check.h"

#define RANKS 3
#define MOST 100003 /* several slots' worth */

static ncclUniqueId ids[3];

static int64_t value(int rank, size_t count, size_t i) { return (rank + 1) * (int64_t)(i + count); }

static enum failure run(struct comm *comm, struct op op) { return engine_run(comm, &op, 1, &patience); }

static struct comm *join(int which, int rank)
{
    struct comm *comm = engine_create(&ids[which], RANKS, rank);
    CHECK(comm && !engine_join(comm, &patience));
    return comm;
}

static void check_calls(struct comm *comm, int rank, size_t count, int64_t *in, int64_t *out)
{
    const int left = (rank + RANKS - 1) % RANKS, right = (rank + 1) % RANKS;
    const int64_t all = RANKS * (RANKS + 1) / 2;
    for (size_t i = 0; i < RANKS * count; i++)
        in[i] = value(rank, count, i);

    CHECK(!run(comm, op_of(ALL_REDUCE, in, out, count, 0)));
    for (size_t i = 0; i < count; i++)
        CHECK(out[i] == all * value(0, count, i));
    CHECK(!run(comm, op_of(REDUCE_SCATTER, in, out, count, 0)));
    for (size_t i = 0; i < count; i++)
        CHECK(out[i] == all * value(0, count, rank * count + i));
    CHECK(!run(comm, op_of(BROADCAST, in, out, count, 1)));
    for (size_t i = 0; i < count; i++)
        CHECK(out[i] == value(1, count, i));
    CHECK(!run(comm, op_of(ALL_GATHER, in, out, count, 0)));
    for (size_t i = 0; i < RANKS * count; i++)
        CHECK(out[i] == value((int)(i / count), count, i % count));
    CHECK(!run(comm, op_of(ALL_TO_ALL, in, out, count, 0)));
    for (size_t i = 0; i < RANKS * count; i++)
        CHECK(out[i] == value((int)(i / count), count, rank * count + i % count));
    struct op ring[] = {op_of(SEND, in, NULL, count, right), op_of(RECV, NULL, out, count, left)};
    CHECK(!engine_run(comm, ring, 2, &patience));
    for (size_t i = 0; i < count; i++)
        CHECK(out[i] == value(left, count, i));
}

static void *be_rank(void *argument)
{
    const int rank = (int)(intptr_t)argument;
    int64_t *in = malloc(RANKS * MOST * sizeof *in), *out = malloc(RANKS * MOST * sizeof *out);
    CHECK(in && out);

    struct comm *comm = join(0, rank);
    for (size_t count = 0; count < 500; count += 7)
        check_calls(comm, rank, count, in, out);
    check_calls(comm, rank, MOST, in, out);
    CHECK(run(comm, op_of(ALL_REDUCE, in, out, 1 + !rank, 0)) == FAILURE_MISMATCH);
    engine_destroy(comm);

    comm = join(1, rank);
    CHECK(!rank || run(comm, op_of(ALL_REDUCE, in, out, 1, 0)) == FAILURE_LOST);
    engine_destroy(comm);

    comm = join(2, rank);
    CHECK(run(comm, op_of(SEND, in, NULL, 1, (rank + 1) % RANKS)) == FAILURE_DEADLOCK);
    engine_destroy(comm);
    free(in);
    free(out);
    return NULL;
}

/* Folds three rows that each repeat one element, long enough for the vector code and a tail. */
static void check_fold(int type, int op, const void *elements, const void *expected)
{
    enum { COUNT = 131, WIDEST = 16 };
    _Alignas(16) char data[4][COUNT * WIDEST];
    const void *rows[] = {data[0], data[1], data[2]};
    size_t width = fold_type_size(type);
    for (size_t row = 0; row < 3; row++)
        for (size_t i = 0; i < COUNT; i++)
            memcpy(data[row] + i * width, (const char *)elements + row * width, width);
    fold(type, op, data[3], rows, 3, COUNT, 1.0);
    for (size_t i = 0; i < COUNT; i++)
        CHECK(!memcmp(data[3] + i * width, expected, width));
}

static void check_folds(void)
{
    /* A plain char is unsigned on aarch64. */
    check_fold(FOLD_I8, FOLD_MIN, (int8_t[]){1, -2, 3}, &(int8_t){-2});
    check_fold(FOLD_U8, FOLD_SUM, (uint8_t[]){200, 200, 0}, &(uint8_t){144});
    check_fold(FOLD_F32, FOLD_SUM, (float[]){1e8f, 1, -1e8f}, &(float){0}); /* in rank order */
    check_fold(FOLD_F32, FOLD_MAX, (float[]){NAN, 2, 1}, &(float){2});
    /* 2048 + 1 + 1 and 256 + 1 + 1: right only if the sum is rounded once. */
    check_fold(FOLD_F16, FOLD_SUM, (uint16_t[]){0x6800, 0x3c00, 0x3c00}, &(uint16_t){0x6801});
    check_fold(FOLD_BF16, FOLD_SUM, (uint16_t[]){0x4380, 0x3f80, 0x3f80}, &(uint16_t){0x4381});
    /* The real part of (a + ai)(a + ai) is 0, unless a fused multiply-add keeps a square's tail. */
    const float a = 1 + 0x1p-13f;
    check_fold(FOLD_C64, FOLD_PROD, (float[]){a, a, a, a, 1, 0}, (float[]){0, 2 + 0x1p-11f});
}

static void check_copies(void)
{
    static unsigned char got[4 * 4096], expected[sizeof got];
    for (int ahead = -2 * 4096; ahead <= 2 * 4096; ahead += 4096)
        for (int more = 0; more < 40; more += 3) {
            unsigned char *start = got + (ahead < 0 ? -ahead : 0);
            for (size_t i = 0; i < sizeof got; i++)
                got[i] = expected[i] = (unsigned char)(i % 251);
            engine_copy(start + ahead + more, start, 5003);
            memmove(expected + (start - got) + ahead + more, expected + (start - got), 5003);
            CHECK(!memcmp(got, expected, sizeof got));
        }
}

int main(void)
{
    check_copies();
    check_folds();
    pthread_t threads[RANKS];
    for (size_t i = 0; i < sizeof ids / sizeof *ids; i++)
        CHECK(!engine_unique_id(&ids[i]));
    for (intptr_t rank = 0; rank < RANKS; rank++)
        CHECK(!pthread_create(&threads[rank], NULL, be_rank, (void *)rank));
    for (int rank = 0; rank < RANKS; rank++)
        pthread_join(threads[rank], NULL);
    puts(fold_vector_code());
}
