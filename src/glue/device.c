/* The driver calls that the books need. None of them waits, so they keep the GIL. */
#include "core.h"

enum { DISABLE_TIMING = 2, RELAXED_CAPTURE_MODE = 2, DEVICE_ORDINAL = 9 };

/* Makes the device's context current, unless it is already. leave_device restores the thread's. */
int enter_device(Runtime *runtime, bool *pushed)
{
    void *current = NULL;
    int code = runtime->context ? runtime->cuCtxGetCurrent(&current) : 0;
    *pushed = !code && current != runtime->context &&
              !(code = runtime->cuCtxPushCurrent(runtime->context));
    return code;
}

void leave_device(Runtime *runtime, bool pushed)
{
    void *popped;
    if (pushed)
        runtime->cuCtxPopCurrent(&popped);
}

/* Python words the error. */
bool check(void *library, const char *function, int code)
{
    return !code || succeeded(PyObject_CallFunction(hooks.raise_error, "Osi", library, function, code));
}

/* Sets `code` to the result of `call`, made in the device's context. */
#define ON_DEVICE(runtime, call)                                               \
    bool pushed = false;                                                       \
    int code = (runtime)->forked ? -1 : enter_device(runtime, &pushed);        \
    if (!code)                                                                 \
        code = (call);                                                         \
    leave_device(runtime, pushed)

/* Events are used again and again, and never destroyed. */
bool take_event(Task *task)
{
    Runtime *runtime = task->queue->runtime;
    if (runtime->spare_count) {
        task->event = runtime->spare_events[--runtime->spare_count];
        return true;
    }
    void **spare = realloc(runtime->spare_events, (runtime->event_count + 1) * sizeof *spare);
    if (!spare)
        return PyErr_NoMemory();
    runtime->spare_events = spare; /* so there is room for every event that comes back */
    ON_DEVICE(runtime, runtime->cuEventCreate(&task->event, DISABLE_TIMING));
    runtime->event_count += !code;
    return check(runtime, "cuEventCreate", code);
}

bool record_event(Task *task)
{
    Runtime *runtime = task->queue->runtime;
    ON_DEVICE(runtime, runtime->cuEventRecord(task->event, task->queue->stream));
    return check(runtime, "cuEventRecord", code);
}

bool wait_for_event(Queue *queue, Task *other)
{
    Runtime *runtime = queue->runtime;
    ON_DEVICE(runtime, runtime->cuStreamWaitEvent(queue->stream, other->event, 0));
    return check(runtime, "cuStreamWaitEvent", code);
}

/* In CUDA's default mode, a query would invalidate a graph capture, even another thread's. */
int query_beside_captures(Runtime *runtime, void *event)
{
    int mode = RELAXED_CAPTURE_MODE;
    bool relaxed = runtime->context && !runtime->cuThreadExchangeStreamCaptureMode(&mode);
    int code = runtime->cuEventQuery(event);
    if (relaxed)
        runtime->cuThreadExchangeStreamCaptureMode(&mode);
    return code;
}

int has_fired(Task *task)
{
    Runtime *runtime = task->queue->runtime;
    ON_DEVICE(runtime, query_beside_captures(runtime, task->event));
    return code == CUDA_NOT_READY ? 0 : check(runtime, "cuEventQuery", code) ? 1 : -1;
}

int is_capturing(Queue *queue)
{
    Runtime *runtime = queue->runtime;
    int status = 0;
    if (!(queue->exposed || queue->asked) || !runtime->context || queue->stream == (void *)LEGACY_STREAM)
        return 0;
    ON_DEVICE(runtime, runtime->cuStreamIsCapturing(queue->stream, &status));
    return check(runtime, "cuStreamIsCapturing", code) ? status != 0 : -1;
}

/* Runtime.gpu_of(address): the number of the GPU that the address is on, or None. */
PyObject *gpu_of(PyObject *object, PyObject *address)
{
    Runtime *runtime = (Runtime *)object;
    void *pointer = PyLong_AsVoidPtr(address);
    int index = 0;
    if (PyErr_Occurred())
        return NULL;
    ON_DEVICE(runtime, runtime->cuPointerGetAttribute(&index, DEVICE_ORDINAL, pointer));
    return code ? Py_NewRef(Py_None) : PyLong_FromLong(index);
}
