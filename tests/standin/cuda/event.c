/* Events. A wait takes the event as it stands, so recording it again later changes nothing. */
#include <time.h>

#include "driver.h"

struct event {
    CUcontext context;
    unsigned life, flags;
    uint64_t recordings;
    struct point point;
    double milliseconds;
};

struct stamp {
    struct work work;
    CUevent handle;
    uint64_t recording;
};

static void run_stamp(struct work *work)
{
    struct stamp *stamp = (struct stamp *)work;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    LOCK_DRIVER();
    struct event *event = standin_handle_object(HANDLE_EVENT, stamp->handle);
    if (event && event->recordings == stamp->recording)
        event->milliseconds = 1e3 * (double)now.tv_sec + 1e-6 * (double)now.tv_nsec;
}

static CUresult find_event(CUevent handle, struct event **event)
{
    *event = standin_handle_object(HANDLE_EVENT, handle);
    if (!*event || (*event)->life != (*event)->context->life)
        return standin_violation(CUDA_ERROR_INVALID_HANDLE, "%s: %p is not a live event",
                                 current_call, (void *)handle);
    return (*event)->context->sticky_error;
}

/* An event last recorded in a capture stands for no real moment, even after the capture. */
static CUresult find_real_event(CUevent handle, struct event **event)
{
    TRY(find_event(handle, event));
    if ((*event)->point.capture_id)
        return invalidate_capture((*event)->point.capture_id, CUDA_ERROR_CAPTURED_EVENT);
    return forbid_unsafe_call();
}

struct mark event_mark(CUevent handle)
{
    struct event *event;
    return find_event(handle, &event) ? (struct mark){0} : event->point.mark;
}

void set_event_mark(CUevent handle, struct mark mark)
{
    struct event *event;
    if (!find_event(handle, &event)) {
        event->recordings++;
        event->point = (struct point){.mark = mark};
    }
}

CUresult cuEventCreate(CUevent *handle, unsigned flags)
{
    DRIVER_CALL();
    CUcontext context;
    TRY(current_context(&context));
    REQUIRE(handle && flags <= (CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING));
    struct event *event = standin_calloc(1, sizeof *event);
    *event = (struct event){.context = context, .life = context->life, .flags = flags};
    *handle = standin_handle_new(HANDLE_EVENT, event);
    standin_gauge_add(EVENTS, +1);
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent handle)
{
    DRIVER_CALL();
    struct event *event;
    TRY(find_event(handle, &event));
    standin_handle_drop(handle);
    free(event);
    standin_gauge_add(EVENTS, -1);
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent handle, CUstream stream_handle)
{
    DRIVER_CALL();
    struct event *event;
    struct stream *stream;
    TRY(find_event(handle, &event));
    TRY(find_current_stream(stream_handle, &stream));
    if (event->context != stream->context)
        return standin_violation(CUDA_ERROR_INVALID_HANDLE,
                                 "an event of device %d was recorded on a stream of device %d",
                                 event->context->ordinal, stream->context->ordinal);
    event->recordings++;
    struct stamp *stamp = NULL;
    if (!(event->flags & CU_EVENT_DISABLE_TIMING) && !stream->capture) {
        stamp = standin_work_new(sizeof *stamp, run_stamp);
        stamp->work.prompt = true;
        stamp->handle = handle;
        stamp->recording = event->recordings;
    }
    struct point point;
    CUresult result = submit(stream, (struct work *)stamp, &point);
    standin_work_release((struct work *)stamp);
    TRY(result);
    TRY(find_event(handle, &event)); /* a full queue lets other threads in */
    event->point = point;
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent handle)
{
    DRIVER_CALL();
    struct event *event;
    TRY(find_real_event(handle, &event));
    return mark_reached(event->point.mark) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent handle)
{
    DRIVER_CALL();
    struct event *event;
    TRY(find_real_event(handle, &event));
    CUcontext context = event->context;
    await_mark(event->point.mark);
    return context->sticky_error;
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start_handle, CUevent end_handle)
{
    DRIVER_CALL();
    struct event *start, *end;
    TRY(find_real_event(start_handle, &start));
    TRY(find_real_event(end_handle, &end));
    if (!start->recordings || !end->recordings || start->context != end->context ||
        (start->flags | end->flags) & CU_EVENT_DISABLE_TIMING)
        return CUDA_ERROR_INVALID_HANDLE;
    if (!mark_reached(start->point.mark) || !mark_reached(end->point.mark))
        return CUDA_ERROR_NOT_READY;
    *milliseconds = (float)(end->milliseconds - start->milliseconds);
    return CUDA_SUCCESS;
}

/* The event may belong to another device. */
CUresult cuStreamWaitEvent(CUstream stream_handle, CUevent handle, unsigned flags)
{
    DRIVER_CALL();
    struct event *event;
    struct stream *stream;
    TRY(find_event(handle, &event));
    TRY(find_current_stream(stream_handle, &stream));
    REQUIRE(flags <= CU_EVENT_WAIT_EXTERNAL);
    if (flags == CU_EVENT_WAIT_EXTERNAL) {
        if (!stream->capture)
            return CUDA_ERROR_ILLEGAL_STATE;
        return capture_node(stream, (struct node){.after = NO_NODE, .external = handle}, NULL);
    }
    return event->recordings ? submit_wait(stream, event->point) : CUDA_SUCCESS;
}
