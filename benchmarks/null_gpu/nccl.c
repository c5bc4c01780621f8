/* A libnccl.so.2 in which every call succeeds at once. Init waits for nobody, so one process can
 * be rank 0 of two. No data moves, except in an all-gather. */
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, SYSTEM_ERROR = 2 };

struct unique_id { char bytes[128]; };
struct comm { int size, rank; };

/* Arguments that a function leaves out are ignored, which the ABI allows. */
#define DO_NOTHING(NAME) int NAME(void) { return SUCCESS; }

DO_NOTHING(ncclAllReduce)
DO_NOTHING(ncclReduce)
DO_NOTHING(ncclReduceScatter)
DO_NOTHING(ncclBroadcast)
DO_NOTHING(ncclBcast)
DO_NOTHING(ncclGather)
DO_NOTHING(ncclScatter)
DO_NOTHING(ncclAlltoAll)
DO_NOTHING(ncclSend)
DO_NOTHING(ncclRecv)
DO_NOTHING(ncclGroupStart)
DO_NOTHING(ncclGroupEnd)
DO_NOTHING(ncclRedOpCreatePreMulSum)
DO_NOTHING(ncclRedOpDestroy)
DO_NOTHING(ncclCommFinalize)

/* Never called, but CuPy does not load without them. */
DO_NOTHING(ncclCommInitAll)
DO_NOTHING(ncclCommSplit)

#define ANSWER(NAME, VALUE)                                                                   \
    int NAME(const struct comm *comm, int *answer) { (void)comm; *answer = VALUE; return SUCCESS; }

ANSWER(ncclCommCount, comm->size)
ANSWER(ncclCommUserRank, comm->rank)
ANSWER(ncclCommCuDevice, 0)
ANSWER(ncclCommGetAsyncError, SUCCESS)

const char *ncclGetErrorString(void) { return "no error"; }
const char *ncclGetLastError(void) { return ""; }

int ncclGetVersion(int *version)
{
    *version = 23207;
    return SUCCESS;
}

int ncclGetUniqueId(struct unique_id *id)
{
    memset(id, 1, sizeof *id);
    return SUCCESS;
}

int ncclCommInitRank(struct comm **comm, int size, struct unique_id id, int rank)
{
    (void)id;
    if (!(*comm = malloc(sizeof **comm)))
        return SYSTEM_ERROR;
    **comm = (struct comm){size, rank};
    return SUCCESS;
}

int ncclCommInitRankConfig(struct comm **comm, int size, struct unique_id id, int rank)
{
    return ncclCommInitRank(comm, size, id, rank);
}

int ncclCommInitRankScalable(struct comm **comm, int size, int rank)
{
    return ncclCommInitRank(comm, size, (struct unique_id){{0}}, rank);
}

int ncclCommDestroy(struct comm *comm)
{
    free(comm);
    return SUCCESS;
}

int ncclCommAbort(struct comm *comm) { return ncclCommDestroy(comm); }

int ncclMemAlloc(void **address, size_t bytes)
{
    return posix_memalign(address, 4096, bytes) ? SYSTEM_ERROR : SUCCESS;
}

int ncclMemFree(void *address)
{
    free(address);
    return SUCCESS;
}

/* Every rank seems to have sent the same, so that settings compared at init agree. */
int ncclAllGather(const void *in, char *out, size_t count, int type, const struct comm *comm)
{
    static const size_t widths[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
    size_t bytes = count * widths[type];
    for (int rank = 0; rank < comm->size; rank++)
        memmove(out + (size_t)rank * bytes, in, bytes);
    return SUCCESS;
}
