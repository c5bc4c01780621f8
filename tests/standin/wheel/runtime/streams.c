/* Streams, events and captures. */
#include "runtime.h"

int launch_work(cudaStream_t handle, struct work *work)
{
    struct stream *stream;
    int result = standin_find_stream(standin_current_device(), handle, &stream);
    if (!result)
        result = standin_launch(&stream, 1, work);
    standin_work_release(work);
    return result;
}

/* The stand-in driver wants a stream's own context to be current. The runtime asks for less. */
static int push_context_of(cudaStream_t stream)
{
    CUcontext context;
    TRY(cuStreamGetCtx(stream, &context));
    return cuCtxPushCurrent(context);
}

static int pop_context(CUresult result)
{
    cuCtxPopCurrent(NULL);
    return result;
}

#define ON_DEVICE_OF(stream, call) (push_context_of(stream) ?: pop_context(call))

FORWARD(cudaStreamCreateWithFlags, (cudaStream_t *stream, unsigned flags),
        cuStreamCreate(stream, flags))
FORWARD(cudaStreamDestroy, (cudaStream_t stream), cuStreamDestroy(stream))
FORWARD(cudaStreamSynchronize, (cudaStream_t stream), cuStreamSynchronize(stream))
FORWARD(cudaStreamGetId, (cudaStream_t stream, unsigned long long *id), cuStreamGetId(stream, id))
FORWARD(cudaStreamWaitEvent, (cudaStream_t stream, cudaEvent_t event, unsigned flags),
        ON_DEVICE_OF(stream, cuStreamWaitEvent(stream, event, flags)))
FORWARD(cudaLaunchHostFunc, (cudaStream_t stream, cudaHostFn_t function, void *argument),
        ON_DEVICE_OF(stream, cuLaunchHostFunc(stream, function, argument)))

FORWARD(cudaEventCreate, (cudaEvent_t *event), cuEventCreate(event, CU_EVENT_DEFAULT))
FORWARD(cudaEventCreateWithFlags, (cudaEvent_t *event, unsigned flags), cuEventCreate(event, flags))
FORWARD(cudaEventDestroy, (cudaEvent_t event), cuEventDestroy(event))
FORWARD(cudaEventQuery, (cudaEvent_t event), cuEventQuery(event))
FORWARD(cudaEventSynchronize, (cudaEvent_t event), cuEventSynchronize(event))
FORWARD(cudaEventRecord, (cudaEvent_t event, cudaStream_t stream),
        ON_DEVICE_OF(stream, cuEventRecord(event, stream)))

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode)
{
    ON_BEHALF_OF_NCCL();
    TRY(cuInit(0));
    return (int)cuThreadExchangeStreamCaptureMode((CUstreamCaptureMode *)mode);
}

FORWARD(cudaStreamIsCapturing, (cudaStream_t stream, enum cudaStreamCaptureStatus *status),
        cuStreamIsCapturing(stream, (CUstreamCaptureStatus *)status))
FORWARD(cudaStreamGetCaptureInfo_v2,
        (cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
         cudaGraph_t *graph, const cudaGraphNode_t **nodes, size_t *count),
        cuStreamGetCaptureInfo_v3(stream, (CUstreamCaptureStatus *)status, (cuuint64_t *)id, graph,
                                  nodes, NULL, count))
FORWARD(cudaStreamUpdateCaptureDependencies,
        (cudaStream_t stream, cudaGraphNode_t *nodes, size_t count, unsigned flags),
        standin_capture_after(stream, nodes, count))
FORWARD(cudaGraphAddEventRecordNode,
        (cudaGraphNode_t *node, cudaGraph_t graph, const cudaGraphNode_t *after, size_t count,
         cudaEvent_t event),
        (count ? CUDA_ERROR_NOT_SUPPORTED : standin_add_record_node(node, graph, event)))
FORWARD(cudaGraphAddDependencies,
        (cudaGraph_t graph, const cudaGraphNode_t *from, const cudaGraphNode_t *to, size_t count),
        (count != 1 ? CUDA_ERROR_NOT_SUPPORTED : standin_place_record_node(graph, *to, *from)))
FORWARD(cudaUserObjectCreate,
        (cudaUserObject_t *object, void *pointer, cudaHostFn_t destroy, unsigned references,
         unsigned flags),
        cuUserObjectCreate(object, pointer, destroy, references, flags))
FORWARD(cudaGraphRetainUserObject,
        (cudaGraph_t graph, cudaUserObject_t object, unsigned count, unsigned flags),
        cuGraphRetainUserObject(graph, object, count, flags))
