/* CUDA's stream calls, and the choice between queueing work and capturing it. */
#include "driver.h"

/* ---- From handles to streams ---- */

static pthread_key_t per_thread_key; /* an array with a stream for each device */

static void close_per_thread_streams(void *array)
{
    struct stream **streams = array;
    if (!standin_forked()) {
        LOCK_DRIVER();
        for (int device = 0; device < MAX_DEVICES; device++)
            if (streams[device])
                stream_close(streams[device]);
    }
    free(streams);
}

__attribute__((constructor)) static void create_key(void)
{
    pthread_key_create(&per_thread_key, close_per_thread_streams);
}

static bool is_default(CUstream handle)
{
    return !handle || handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD;
}

static struct stream *default_stream(CUcontext context, CUstream handle)
{
    struct stream **slot = &context->legacy_stream;
    if (handle == CU_STREAM_PER_THREAD) {
        if (!pthread_getspecific(per_thread_key))
            pthread_setspecific(per_thread_key, standin_calloc(MAX_DEVICES, sizeof *slot));
        slot = (struct stream **)pthread_getspecific(per_thread_key) + context->ordinal;
    }
    if (!*slot)
        *slot = stream_open(context, CU_STREAM_DEFAULT, LEAST_PRIORITY);
    return *slot;
}

CUresult find_stream(CUstream handle, struct stream **stream)
{
    if (is_default(handle)) {
        CUcontext context;
        TRY(current_context(&context));
        *stream = default_stream(context, handle);
        return CUDA_SUCCESS;
    }
    *stream = standin_handle_object(HANDLE_STREAM, handle);
    if (!*stream || (*stream)->life != (*stream)->context->life)
        return standin_violation(CUDA_ERROR_INVALID_HANDLE, "%s: %p is not a live stream",
                                 current_call, (void *)handle);
    return (*stream)->context->sticky_error;
}

CUresult find_current_stream(CUstream handle, struct stream **stream)
{
    TRY(find_stream(handle, stream));
    return require_current((*stream)->context);
}

CUresult standin_find_stream(int device, CUstream handle, struct stream **stream)
{
    TRY(driver_admit("NCCL"));
    LOCK_DRIVER();
    CUcontext context = &machine.devices[device];
    if (is_default(handle))
        *stream = default_stream(context, handle);
    else
        TRY(find_stream(handle, stream));
    if ((*stream)->context != context)
        return standin_violation(CUDA_ERROR_INVALID_HANDLE,
                                 "a communicator of device %d was given a stream of device %d",
                                 device, (*stream)->context->ordinal);
    return context->sticky_error;
}

/* ---- Submitting ---- */

CUresult submit(struct stream *stream, struct work *work, struct point *point)
{
    if (stream->capture)
        return capture_node(stream, (struct node){.work = work, .after = NO_NODE}, point);
    TRY(forbid_implicit_join(stream));
    struct mark mark = enqueue(stream, (struct mark){0}, work);
    if (point)
        *point = (struct point){.mark = mark};
    return CUDA_SUCCESS;
}

CUresult submit_and_release(struct stream *stream, struct work *work)
{
    CUresult result = submit(stream, work, NULL);
    standin_work_release(work);
    return result;
}

CUresult submit_wait(struct stream *stream, struct point point)
{
    if (stream->capture || point.capture_id)
        return capture_wait(stream, point);
    TRY(forbid_implicit_join(stream));
    enqueue(stream, point.mark, NULL);
    return CUDA_SUCCESS;
}

bool standin_is_capturing(struct stream *stream)
{
    LOCK_DRIVER();
    return stream->capture;
}

bool standin_same_capture(struct stream *const *streams, size_t count)
{
    LOCK_DRIVER();
    for (size_t i = 1; i < count; i++)
        if (streams[i]->capture != streams[0]->capture)
            return false;
    return true;
}

CUresult standin_launch(struct stream *const *streams, size_t count, struct work *work)
{
    TRY(driver_admit("NCCL's launch"));
    LOCK_DRIVER();
    for (size_t i = 0; i < count; i++)
        if (!streams[i]->open)
            return standin_violation(CUDA_ERROR_INVALID_HANDLE,
                                     "a stream was destroyed before NCCL launched on it");
    struct point point;
    for (size_t i = 1; i < count; i++) {
        TRY(submit(streams[i], NULL, &point));
        TRY(submit_wait(streams[0], point));
    }
    TRY(submit(streams[0], work, &point));
    for (size_t i = 1; i < count; i++)
        TRY(submit_wait(streams[i], point));
    return CUDA_SUCCESS;
}

/* ---- The calls. Those that only ask, wait or destroy need no current context. ---- */

static CUresult create(CUstream *handle, unsigned flags, int priority)
{
    CUcontext context;
    TRY(current_context(&context));
    REQUIRE(handle && flags <= CU_STREAM_NON_BLOCKING);
    priority = priority > LEAST_PRIORITY ? LEAST_PRIORITY : priority;
    priority = priority < GREATEST_PRIORITY ? GREATEST_PRIORITY : priority;
    *handle = standin_handle_new(HANDLE_STREAM, stream_open(context, flags, priority));
    standin_gauge_add(STREAMS, +1);
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *handle, unsigned flags)
{
    DRIVER_CALL();
    return create(handle, flags, LEAST_PRIORITY);
}

CUresult cuStreamCreateWithPriority(CUstream *handle, unsigned flags, int priority)
{
    DRIVER_CALL();
    return create(handle, flags, priority);
}

CUresult cuStreamDestroy(CUstream handle)
{
    DRIVER_CALL();
    struct stream *stream;
    if (is_default(handle))
        return standin_violation(CUDA_ERROR_INVALID_HANDLE, "a default stream was destroyed");
    TRY(find_stream(handle, &stream));
    if (stream->capture && !leave_capture(stream))
        return forbid_captured_stream(stream);
    standin_handle_drop(handle);
    stream_close(stream);
    standin_gauge_add(STREAMS, -1);
    return CUDA_SUCCESS;
}

static CUresult find_horizon(CUstream handle, struct mark *horizon)
{
    struct stream *stream;
    TRY(find_stream(handle, &stream));
    TRY(forbid_captured_stream(stream));
    TRY(forbid_implicit_join(stream));
    TRY(forbid_unsafe_call());
    *horizon = stream_horizon(stream);
    return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream handle)
{
    DRIVER_CALL();
    struct mark horizon;
    TRY(find_horizon(handle, &horizon));
    return mark_reached(horizon) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamSynchronize(CUstream handle)
{
    DRIVER_CALL();
    struct mark horizon;
    TRY(find_horizon(handle, &horizon));
    CUcontext context = horizon.stream->context;
    await_mark(horizon);
    return context->sticky_error;
}

#define DEFINE_GETTER(NAME, TYPE, FIELD)                                                      \
    CUresult NAME(CUstream handle, TYPE *value)                                               \
    {                                                                                         \
        DRIVER_CALL();                                                                        \
        struct stream *stream;                                                                \
        REQUIRE(value);                                                                       \
        TRY(find_stream(handle, &stream));                                                    \
        *value = stream->FIELD;                                                               \
        return CUDA_SUCCESS;                                                                  \
    }

DEFINE_GETTER(cuStreamGetPriority, int, priority)
DEFINE_GETTER(cuStreamGetFlags, unsigned, flags)
DEFINE_GETTER(cuStreamGetId, unsigned long long, id)
DEFINE_GETTER(cuStreamGetCtx, CUcontext, context)
DEFINE_GETTER(cuStreamGetDevice, CUdevice, context->ordinal)

CUresult cuStreamGetCtx_v2(CUstream handle, CUcontext *context, CUgreenCtx *green)
{
    CUcontext unwanted;
    if (green)
        *green = NULL;
    return cuStreamGetCtx(handle, context ? context : &unwanted);
}
