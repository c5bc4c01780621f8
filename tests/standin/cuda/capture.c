/* Stream capture, and all that it forbids. */
#include "driver.h"

static struct CUgraph_st *captures; /* those in progress */
static _Thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

static struct CUgraph_st *find_capture(uint64_t id)
{
    struct CUgraph_st *capture = captures;
    while (capture && capture->id != id)
        capture = capture->next;
    return capture;
}

CUresult invalidate_capture(uint64_t id, CUresult code)
{
    struct CUgraph_st *capture = find_capture(id);
    if (!capture)
        return standin_violation(code, "%s on an event of a finished capture", current_call);
    capture->invalidated = true;
    return standin_violation(code, "%s invalidated a stream capture (error %d)", current_call,
                             code);
}

/* Allocating, freeing, waiting and asking, even about other streams. */
CUresult forbid_unsafe_call(void)
{
    if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED)
        return CUDA_SUCCESS;
    CUresult result = CUDA_SUCCESS;
    for (struct CUgraph_st *capture = captures; capture; capture = capture->next) {
        bool forbids = pthread_equal(capture->thread, pthread_self())
                           ? capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED
                           : capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
                                 thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
        if (forbids)
            result = invalidate_capture(capture->id, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    }
    return result;
}

CUresult standin_forbid_in_capture(const char *what)
{
    TRY(driver_admit(what));
    LOCK_DRIVER();
    return forbid_unsafe_call();
}

CUresult forbid_captured_stream(struct stream *stream)
{
    if (!stream->capture)
        return CUDA_SUCCESS;
    return invalidate_capture(stream->capture->id, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
}

/* A capture that holds a stream of the context, leaving out streams with one of the flags. */
static struct CUgraph_st *capture_in(CUcontext context, unsigned ignored_flags)
{
    for (struct CUgraph_st *capture = captures; capture; capture = capture->next)
        for (int lane = 0; lane < capture->lane_count; lane++)
            if (capture->lanes[lane]->context == context &&
                !(capture->lanes[lane]->flags & ignored_flags))
                return capture;
    return NULL;
}

CUresult forbid_captured_context(CUcontext context)
{
    struct CUgraph_st *capture = capture_in(context, 0);
    return capture ? invalidate_capture(capture->id, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
                   : CUDA_SUCCESS;
}

/* The legacy stream would have to wait for a blocking stream that is being captured. */
static struct CUgraph_st *implicitly_joined(struct stream *stream)
{
    bool legacy = stream == stream->context->legacy_stream;
    return legacy ? capture_in(stream->context, CU_STREAM_NON_BLOCKING) : NULL;
}

CUresult forbid_implicit_join(struct stream *stream)
{
    struct CUgraph_st *capture = implicitly_joined(stream);
    return capture ? invalidate_capture(capture->id, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)
                   : CUDA_SUCCESS;
}

CUresult capture_node(struct stream *stream, struct node node, struct point *point)
{
    struct CUgraph_st *capture = stream->capture;
    if (capture->invalidated)
        return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    node.lane = 0;
    while (capture->lanes[node.lane] != stream)
        node.lane++;
    if (node.work)
        node.work->references++;
    if (point)
        *point = (struct point){.capture_id = capture->id, .node = capture->node_count};
    capture->nodes = standin_resize(capture->nodes, capture->node_count + 1, sizeof node);
    capture->nodes[capture->node_count++] = node;
    return CUDA_SUCCESS;
}

/* Waiting for a captured event draws the stream into that capture. */
CUresult capture_wait(struct stream *stream, struct point point)
{
    struct CUgraph_st *capture = find_capture(point.capture_id);
    CUresult code = capture ? CUDA_ERROR_STREAM_CAPTURE_MERGE : CUDA_ERROR_STREAM_CAPTURE_ISOLATION;
    if (stream->capture && stream->capture != capture)
        return invalidate_capture(stream->capture->id, code);
    if (!capture)
        return invalidate_capture(point.capture_id, CUDA_ERROR_INVALID_VALUE);
    if (!stream->capture) {
        if (stream == stream->context->legacy_stream || capture->lane_count == MAX_LANES)
            return invalidate_capture(capture->id, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
        capture->lanes[capture->lane_count++] = stream;
        stream->capture = capture;
    }
    return capture_node(stream, (struct node){.after = point.node}, NULL);
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode)
{
    static uint64_t ids;
    DRIVER_CALL();
    struct stream *stream;
    TRY(find_current_stream(handle, &stream));
    REQUIRE(mode <= CU_STREAM_CAPTURE_MODE_RELAXED);
    if (stream == stream->context->legacy_stream)
        return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    if (stream->capture)
        return CUDA_ERROR_ILLEGAL_STATE;
    struct CUgraph_st *capture = standin_calloc(1, sizeof *capture);
    *capture = (struct CUgraph_st){.lanes = {stream}, .lane_count = 1, .next = captures,
                                   .id = ++ids, .mode = mode, .thread = pthread_self()};
    capture->handle = standin_handle_new(HANDLE_GRAPH, capture);
    captures = stream->capture = capture;
    return CUDA_SUCCESS;
}

/* Whether the end of lane 0 comes after all the work. */
static bool all_joined(const struct CUgraph_st *capture)
{
    size_t joined_below[MAX_LANES] = {capture->node_count};
    for (size_t index = capture->node_count; index-- > 0;) {
        struct node node = capture->nodes[index];
        if (index >= joined_below[node.lane]) {
            if (node.work)
                return false;
        } else if (node.after != NO_NODE) {
            size_t *bound = &joined_below[capture->nodes[node.after].lane];
            *bound = *bound > node.after ? *bound : node.after + 1;
        }
    }
    return true;
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph *graph)
{
    DRIVER_CALL();
    struct stream *stream;
    TRY(find_stream(handle, &stream));
    REQUIRE(graph);
    struct CUgraph_st *capture = stream->capture;
    if (!capture)
        return CUDA_ERROR_ILLEGAL_STATE;
    if (capture->lanes[0] != stream)
        return invalidate_capture(capture->id, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
    if (capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED &&
        !pthread_equal(capture->thread, pthread_self()))
        return CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD;

    struct CUgraph_st **link = &captures;
    while (*link != capture)
        link = &(*link)->next;
    *link = capture->next;
    for (int lane = 0; lane < capture->lane_count; lane++)
        capture->lanes[lane]->capture = NULL;

    CUresult result = capture->invalidated ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
                      : all_joined(capture) ? CUDA_SUCCESS
                                            : CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
    *graph = result ? NULL : capture->handle;
    if (result)
        graph_free(capture);
    else
        standin_gauge_add(GRAPHS, +1);
    return result;
}

static CUresult describe(CUstream handle, CUstreamCaptureStatus *status, struct stream **stream)
{
    TRY(find_stream(handle, stream));
    REQUIRE(status);
    if (implicitly_joined(*stream))
        return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
    struct CUgraph_st *capture = (*stream)->capture;
    *status = !capture              ? CU_STREAM_CAPTURE_STATUS_NONE
              : capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                     : CU_STREAM_CAPTURE_STATUS_ACTIVE;
    return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus *status)
{
    DRIVER_CALL();
    struct stream *stream;
    return describe(handle, status, &stream);
}

CUresult cuStreamGetCaptureInfo_v3(CUstream handle, CUstreamCaptureStatus *status, cuuint64_t *id,
                                   CUgraph *graph, const CUgraphNode **dependencies,
                                   const CUgraphEdgeData **edges, size_t *dependency_count)
{
    DRIVER_CALL();
    struct stream *stream;
    TRY(describe(handle, status, &stream));
    if (id)
        *id = stream->capture ? stream->capture->id : 0;
    if (graph)
        *graph = stream->capture ? stream->capture->handle : NULL;
    static _Thread_local CUgraphNode last;
    if (dependencies || dependency_count)
        last = stream->capture ? last_node(stream) : NULL;
    if (dependencies)
        *dependencies = last ? &last : NULL;
    if (edges)
        *edges = NULL;
    if (dependency_count)
        *dependency_count = last != NULL;
    return CUDA_SUCCESS;
}

CUresult cuStreamGetCaptureInfo_v2(CUstream handle, CUstreamCaptureStatus *status, cuuint64_t *id,
                                   CUgraph *graph, const CUgraphNode **dependencies,
                                   size_t *dependency_count)
{
    return cuStreamGetCaptureInfo_v3(handle, status, id, graph, dependencies, NULL,
                                     dependency_count);
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
    DRIVER_CALL();
    REQUIRE(mode && *mode <= CU_STREAM_CAPTURE_MODE_RELAXED);
    CUstreamCaptureMode before = thread_mode;
    thread_mode = *mode;
    *mode = before;
    return CUDA_SUCCESS;
}
