/* Just enough of NCCL's ABI to see what the binding passes, and what it does with the result. */
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <unistd.h>

typedef struct { char internal[128]; } ncclUniqueId;

int version = VERSION, result;
uint64_t seen[7];
ncclUniqueId seen_id;
atomic_int entered, released;

int ncclGetVersion(int *out) { *out = version; return result; }
const char *ncclGetErrorString(int code) { return code == 2 ? "system error" : "other error"; }
const char *ncclGetLastError(void *comm) { return comm ? "" : "disk \xff full"; }
int ncclAlltoAll(void) { return result; }
int ncclCommRevoke(void) { return result; }

int ncclAllReduce(void *in, void *out, size_t count, int type, int op, void *comm, void *stream) {
    uint64_t all[7] = {(uintptr_t)in, (uintptr_t)out, count, type, op, (uintptr_t)comm,
                       (uintptr_t)stream};
    for (int i = 0; i < 7; i++) seen[i] = all[i];
    return result;
}

int ncclCommInitRank(uint64_t *comm, int size, ncclUniqueId id, int rank) {
    seen_id = id;
    if (comm) *comm = (uint64_t)size << 40 | (uint64_t)rank;
    return result;
}

/* Succeeds only if another thread gets to run meanwhile. */
int ncclGroupEnd(void) {
    entered = 1;
    for (int i = 0; i < 20000 && !released; i++) usleep(1000);
    return released ? 0 : 3;
}
