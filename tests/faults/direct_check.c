/* Drives the engine's direct reads, with a process_vm_readv that does what argv[1] says. The ranks
 * are two threads. It prints how many reads there were, and exits with 0 if all is well. */
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#include "check.h"

#define COUNT 40001

static const char *scenario;
static enum kind kind;
static ncclUniqueId id;
static struct comm *comms[2];
static _Atomic int reads, has_returned;
static _Thread_local int rank;

static bool is(const char *name) { return !strcmp(scenario, name); }

ssize_t process_vm_readv(pid_t pid, const struct iovec *here, unsigned long here_count,
                         const struct iovec *there, unsigned long there_count, unsigned long flags)
{
    CHECK(pid == getpid() && here_count == 1 && there_count == 1 && !flags);
    reads++;
    if (is("refused") || (is("refused to one") && rank == 1))
        return errno = EPERM, -1;
    if (is("lender gives up") && rank == 1) {
        usleep(20000); /* it has done its own part by then, and waits for this one */
        engine_abort(comms[0]);
        while (!has_returned)
            usleep(100);
    }
    size_t bytes = is("cut short") ? here->iov_len / 2 : here->iov_len;
    memcpy(here->iov_base, there->iov_base, bytes);
    return (ssize_t)bytes;
}

static int64_t value(int owner, int call, size_t i) { return (int64_t)i * 100 + call * 2 + owner; }

static enum failure make_call(int call, int64_t *in, int64_t *out)
{
    for (size_t i = 0; i < 2 * COUNT; i++)
        in[i] = value(rank, call, i);
    struct op ops[] = {op_of(kind, in, out, COUNT, kind == SEND ? 1 - rank : kind == GATHER),
                       op_of(RECV, NULL, out, COUNT, 1 - rank)};
    if (engine_run(comms[rank], ops, kind == SEND ? 2 : 1, &patience))
        return engine_failure(comms[rank]);

    bool one_source = kind == BROADCAST || kind == SCATTER || kind == SEND;
    size_t start = kind == SCATTER || kind == ALL_TO_ALL ? (size_t)rank * COUNT : 0;
    for (size_t i = 0; i < (one_source ? 1 : kind == GATHER && !rank ? 0 : 2) * COUNT; i++)
        CHECK(out[i] == value(kind == SEND ? 1 - rank : (int)(i / COUNT), call, start + i % COUNT));
    return FAILURE_NONE;
}

static void *be_rank(void *argument)
{
    static int64_t buffers[2][2][2 * COUNT];
    rank = (int)(intptr_t)argument;
    int64_t *in = buffers[rank][0], *out = is("in place") ? in : buffers[rank][1];
    CHECK(!engine_join(comms[rank], &patience));
    enum failure failure = FAILURE_NONE;
    for (int call = 0; call < 8 && !failure; call++)
        failure = make_call(call, in, out);
    CHECK(failure == (!is("lender gives up") ? FAILURE_NONE : rank ? FAILURE_LOST : FAILURE_ABORTED));
    if (failure && !rank) {
        memset(in, 0, sizeof buffers[0][0]); /* it is the caller's again */
        has_returned = true;
    }
    return NULL;
}

int main(int count, char **arguments)
{
    CHECK(count == 3 && !engine_unique_id(&id));
    scenario = arguments[1];
    kind = (enum kind)atoi(arguments[2]);
    pthread_t threads[2];
    for (int i = 0; i < 2; i++)
        CHECK((comms[i] = engine_create(&id, 2, i)));
    for (intptr_t i = 0; i < 2; i++)
        CHECK(!pthread_create(&threads[i], NULL, be_rank, (void *)i));
    for (int i = 0; i < 2; i++)
        pthread_join(threads[i], NULL);
    for (int i = 0; i < 2; i++)
        engine_destroy(comms[i]);
    printf("%d\n", reads);
}
