/* What the stand-in libcuda exports besides CUDA: for the stand-in libnccl, for the runtime under
 * NVIDIA's libnccl, and for tests. None of these functions is counted as a call or needs a
 * current context. */
#ifndef STANDIN_BRIDGE_H
#define STANDIN_BRIDGE_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(default)
#include <cuda.h>

#define MAX_DEVICES 64
#define DEVICE_NAME "Stand-in GPU"
#define FIRST_PCI_BUS 0x10
#define LENGTH(array) (sizeof(array) / sizeof *(array))

/* ---- support.c ---- */

long long standin_setting(const char *variable, long long otherwise);
void *standin_calloc(size_t count, size_t size); /* these two abort if memory is short */
void *standin_resize(void *array, size_t count, size_t size);
uint64_t standin_mix(uint64_t value);
void standin_sleep(double seconds);
void standin_scribble(void *memory, size_t bytes);
void standin_start_thread(void *(*function)(void *), void *argument);

/* ---- calls.c: counters, injected faults and violations ---- */

struct call_site;

/* Counts a call and plays the fault planned for it. Returns the code to fail with, or 0. */
int standin_enter(struct call_site *_Atomic *cache, const char *function);

#define RETURN_IF_FAULT_INJECTED()                                                            \
    do {                                                                                      \
        static struct call_site *_Atomic site;                                                \
        int injected = standin_enter(&site, __func__);                                        \
        if (injected)                                                                         \
            return injected;                                                                  \
    } while (0)

/* While this is on, the thread's calls are NCCL's own: they meet no planned fault, and change no
 * counter or gauge. Returns whether it was on. */
bool standin_work_for_nccl(bool on);

/* Reports something that hardware might punish only now and then. Returns `code`. */
int standin_violation(int code, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* controls.py has the same fields in the same order. */
enum gauge {
    DEVICE_BYTES, DEVICE_ALLOCATIONS, PINNED_BYTES, PINNED_ALLOCATIONS,
    STREAMS, EVENTS, MODULES, GRAPHS, COMMUNICATORS, REGISTRATIONS, REDUCTION_OPS,
    SUSPENDED_COMMUNICATORS,
    BYTES_TO_DEVICE, BYTES_TO_HOST, BYTES_WITHIN_DEVICE, PAGEABLE_COPIES,
    GAUGES
};
void standin_gauge_add(enum gauge gauge, long long amount);

/* ---- handles.c: a stale, truncated or invented handle is noticed, not followed ---- */

enum handle_kind {
    HANDLE_STREAM = 1, HANDLE_EVENT, HANDLE_MODULE, HANDLE_FUNCTION, HANDLE_GRAPH,
    HANDLE_GRAPH_EXEC, HANDLE_COMMUNICATOR, HANDLE_USER_OBJECT,
};
void *standin_handle_new(enum handle_kind kind, void *object);
void *standin_handle_object(enum handle_kind kind, const void *handle); /* NULL if invalid */
void standin_handle_drop(const void *handle);

/* ---- device.c ---- */

struct device_identity {
    int physical;
    int compute_capability;
};

CUresult standin_start(void); /* cuInit */
bool standin_forked(void);
int standin_current_device(void); /* -1 without a live current context */

/* Retains the primary context for good, as the CUDA runtime inside NCCL does. */
CUresult standin_adopt_device(int device, struct device_identity *identity);

/* ---- memory.c ---- */

struct block;

/* Memory in use by running work. The block cannot go away until the view is closed. */
struct view {
    struct block *block;
    char *host;
};

/* These report a violation, naming `what`, unless `device` can reach the whole range. */
bool standin_check_range(int device, const void *address, size_t bytes, const char *what);
bool standin_open_view(struct view *view, int device, const void *address, size_t bytes,
                       const char *what);
void standin_close_view(struct view *view);

CUresult standin_allocate_for_nccl(void **address, size_t bytes);
CUresult standin_free_for_nccl(void *address);
bool standin_allocated_for_nccl(const void *address);
void standin_count_registration(const void *address, int change);

/* Memory that the caller has mapped itself, at an address that host and device share. Only that
 * which is `counted` shows in the gauges. Removing gives its size, or 0 if there is none. */
CUresult standin_add_mapping(void *pointer, size_t bytes, int device, bool pinned, bool counted);
size_t standin_remove_mapping(void *pointer);
bool standin_is_mapped(const void *pointer, size_t bytes, const char *what); /* else a violation */

/* ---- capture.c and nodes.c ---- */

CUresult standin_forbid_in_capture(const char *what);
CUresult standin_capture_after(CUstream handle, const CUgraphNode *nodes, size_t count);

/* A node that records an event at each launch, once it has been placed after another node. */
CUresult standin_add_record_node(CUgraphNode *node, CUgraph graph, CUevent event);
CUresult standin_place_record_node(CUgraph graph, CUgraphNode node, CUgraphNode after);

/* ---- queue.c and stream.c ---- */

struct stream;

/* A place in a stream: it is reached once `ticket` entries have finished. */
struct mark {
    struct stream *stream; /* NULL: reached from the start */
    uint64_t ticket;
};

/* Something that a stream runs. It starts a larger struct, which holds the arguments.
 * A graph runs the same work many times. */
struct work {
    void (*run)(struct work *work);
    void (*destroy)(struct work *work); /* may be NULL; must not take the driver's lock */
    struct mark *chain; /* if set, work that shares it runs in order, whatever the streams */
    bool prompt;        /* gets no random delay */
    atomic_int references;
};

void *standin_work_new(size_t size, void (*run)(struct work *));
void standin_work_release(struct work *work);

CUresult standin_find_stream(int device, CUstream handle, struct stream **stream);
bool standin_same_capture(struct stream *const *streams, size_t count);
bool standin_is_capturing(struct stream *stream);
void standin_await_device(int device);

/* Runs `work` after all that is in the streams, and before all that comes later. */
CUresult standin_launch(struct stream *const *streams, size_t count, struct work *work);

#pragma GCC visibility pop
#endif
