/* The inside of the stand-in libcuda.
 *
 * One lock guards everything declared here, and every function here expects it to be held.
 * Those that wait let go of it meanwhile. Work runs without it. */
#ifndef STANDIN_DRIVER_H
#define STANDIN_DRIVER_H

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "../bridge.h"

extern pthread_mutex_t driver_lock;

static inline void unlock_at_exit(pthread_mutex_t **lock) { pthread_mutex_unlock(*lock); }

/* Holds the lock until the enclosing block is left. */
#define LOCK_DRIVER()                                                                         \
    pthread_mutex_t *held __attribute__((cleanup(unlock_at_exit))) = &driver_lock;            \
    pthread_mutex_lock(held)

#define TRY(call)                                                                             \
    do {                                                                                      \
        CUresult failed = (call);                                                             \
        if (failed)                                                                           \
            return failed;                                                                    \
    } while (0)

#define REQUIRE(condition) TRY((condition) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE)

/* The first line of every CUDA function that needs cuInit. */
#define DRIVER_CALL()                                                                         \
    RETURN_IF_FAULT_INJECTED();                                                               \
    TRY(driver_admit(__func__));                                                              \
    LOCK_DRIVER()

/* ---- device.c and context.c ---- */

/* A device and its primary context. There are no other contexts. */
struct CUctx_st {
    int ordinal, physical;
    int references;
    unsigned life; /* rises when the last reference goes, which ends older streams and events */
    CUresult sticky_error;
    size_t used_bytes;
    struct stream *legacy_stream;
};

struct machine {
    int device_count, compute_capability;
    size_t memory_bytes;
    uint64_t seed;
    double mean_delay;
    struct CUctx_st devices[MAX_DEVICES];
};

extern struct machine machine;
extern _Thread_local bool inside_host_function;
extern _Thread_local const char *current_call;

CUresult driver_admit(const char *function); /* called without the lock */
CUresult find_device(CUdevice ordinal, CUcontext *context);
CUresult current_context(CUcontext *context);
CUresult require_current(CUcontext owner);

/* ---- memory.c ---- */

enum memory_kind { PAGEABLE, DEVICE_MEMORY, PINNED, MANAGED };

enum memory_kind memory_kind_of(CUdeviceptr address); /* freed device memory is DEVICE_MEMORY */
CUresult check_range(CUcontext context, CUdeviceptr address, size_t bytes, const char *what);
void free_all_memory(CUcontext context);

/* ---- queue.c ---- */

#define QUEUE_DEPTH 1024
#define LEAST_PRIORITY 0
#define GREATEST_PRIORITY (-5)

struct entry {
    struct mark after;
    struct work *work; /* NULL: only waits */
};

/* Streams are recycled, never freed, and their counts only rise: so a mark is valid for ever. */
struct stream {
    struct stream *next;
    CUcontext context;
    unsigned life, flags;
    int priority;
    bool open, has_thread;
    uint64_t id, random;
    uint64_t submitted, finished;
    pthread_cond_t changed;
    struct CUgraph_st *capture;
    struct entry entries[QUEUE_DEPTH];
};

struct stream *stream_open(CUcontext context, unsigned flags, int priority);
void stream_close(struct stream *stream);
struct mark stream_end(struct stream *stream);
bool mark_reached(struct mark mark);
void await_mark(struct mark mark);
void await_context(CUcontext context);

/* Queues `work` behind `after` and behind what the legacy stream's rules add. */
struct mark enqueue(struct stream *stream, struct mark after, struct work *work);

/* The mark that a query or a wait for the stream means. */
struct mark stream_horizon(struct stream *stream);

/* ---- stream.c ---- */

/* A place in a stream or in a capture: what an event remembers. */
struct point {
    struct mark mark;
    uint64_t capture_id; /* 0: not captured */
    size_t node;
};

CUresult find_stream(CUstream handle, struct stream **stream);
CUresult find_current_stream(CUstream handle, struct stream **stream); /* checks the context */

/* Queues or captures `work`, which may be NULL. The caller keeps its own reference. */
CUresult submit(struct stream *stream, struct work *work, struct point *point);
CUresult submit_and_release(struct stream *stream, struct work *work);
CUresult submit_wait(struct stream *stream, struct point point);

/* ---- hold.c ---- */

CUresult launch_spin(struct stream *stream, void *slot);

/* ---- strided.c ---- */

CUresult launch_strided_copy(struct stream *stream, const void *job, unsigned boxes);

/* ---- elementwise.c ---- */

CUresult launch_elementwise(struct stream *stream, const void *job);

/* ---- event.c ---- */

struct mark event_mark(CUevent handle);
void set_event_mark(CUevent handle, struct mark mark);

/* ---- capture.c, nodes.c and graph.c ---- */

#define NO_NODE SIZE_MAX
#define MAX_LANES 64

struct node {
    int lane;
    struct work *work;
    size_t after;     /* an earlier node, or NO_NODE */
    CUevent external; /* an event to wait for as it stands at each launch, or NULL */
    CUevent recorded; /* an event to record at each launch, or NULL */
};

/* Each stream that joins a capture is a lane, and lane 0 began it. */
struct CUgraph_st {
    struct node *nodes;
    size_t node_count;
    struct stream *lanes[MAX_LANES];
    int lane_count;
    struct work **objects; /* the user objects that it keeps alive */
    size_t object_count;

    struct CUgraph_st *next; /* the rest matters only during the capture */
    uint64_t id;
    CUgraph handle;
    CUstreamCaptureMode mode;
    pthread_t thread;
    bool invalidated;
};

CUresult capture_node(struct stream *stream, struct node node, struct point *point);
CUresult capture_wait(struct stream *stream, struct point point);
CUresult invalidate_capture(uint64_t id, CUresult code);
CUgraphNode last_node(const struct stream *stream); /* NULL if it has none */
bool leave_capture(struct stream *stream);
void graph_free(struct CUgraph_st *graph);

/* Each refuses something during a capture, and invalidates that capture. */
CUresult forbid_unsafe_call(void);
CUresult forbid_captured_stream(struct stream *stream);
CUresult forbid_captured_context(CUcontext context);
CUresult forbid_implicit_join(struct stream *stream);

/* Signatures that only one of the CUDA 12 and CUDA 13 headers has. */
#pragma GCC visibility push(default)
CUresult cuCtxGetDevice_v2(CUdevice *device, CUcontext context);
CUresult cuCtxSynchronize_v2(CUcontext context);
CUresult cuStreamGetCaptureInfo_v2(CUstream handle, CUstreamCaptureStatus *status, cuuint64_t *id,
                                   CUgraph *graph, const CUgraphNode **dependencies,
                                   size_t *dependency_count);
#pragma GCC visibility pop

#endif
