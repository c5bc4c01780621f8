/* Rank 0 gives up, and overwrites and frees its window, while rank 1 is reading it in the call that
 * argv[1] numbers. The ranks are threads. Rank 1 is held there by a fault as it stores its result. */
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "check.h"

#define COUNT (3 << 15)
#define TRAP (5 << 16) /* this far in, even an all-reduce stores only after its last meeting but one */
#define BYTES (2 * COUNT * sizeof(int64_t))

static enum kind kind;
static struct comm *comms[2];
static char *outs[2];
static _Atomic bool has_freed;

static void hold_reader(int number)
{
    signal(number, SIG_DFL); /* a second fault is a crash */
    usleep(20000);           /* rank 0 has done all that it can by then */
    engine_abort(comms[0]);
    while (!has_freed)
        usleep(100);
    mprotect(outs[1], BYTES, PROT_READ | PROT_WRITE);
}

static void *be_rank(void *argument)
{
    const int rank = (int)(intptr_t)argument;
    struct window *windows[2];
    char *in = engine_allocate(BYTES), *out = outs[rank] = engine_allocate(BYTES);
    CHECK(in && out && !engine_join(comms[rank], &patience));
    CHECK(engine_register(comms[rank], in, &windows[0]) && windows[0]);
    CHECK(engine_register(comms[rank], out, &windows[1]) && windows[1]);
    CHECK(!rank || !mprotect(out + TRAP, 1, PROT_READ));

    int peer = kind == SEND ? 1 - rank : kind == GATHER || kind == REDUCE;
    struct op op = op_of(kind == SEND && rank ? RECV : kind, in, out, COUNT, peer);
    CHECK(engine_run(comms[rank], &op, 1, &patience) == (rank ? FAILURE_LOST : FAILURE_ABORTED));
    for (int i = 0; i < 2; i++)
        engine_deregister(comms[rank], windows[i]);
    memset(in, 7, BYTES);
    engine_free(in);
    engine_free(out);
    has_freed = true;
    return NULL;
}

int main(int count, char **arguments)
{
    ncclUniqueId id;
    CHECK(count == 2 && !engine_unique_id(&id));
    kind = (enum kind)atoi(arguments[1]);
    signal(SIGSEGV, hold_reader);
    pthread_t threads[2];
    for (int i = 0; i < 2; i++)
        CHECK((comms[i] = engine_create(&id, 2, i)));
    for (intptr_t i = 0; i < 2; i++)
        CHECK(!pthread_create(&threads[i], NULL, be_rank, (void *)i));
    for (int i = 0; i < 2; i++)
        pthread_join(threads[i], NULL);
    for (int i = 0; i < 2; i++)
        engine_destroy(comms[i]);
}
