/* Copies and fills. Each returns as early, and blocks as long, as CUDA's manual allows. */
#include "driver.h"

/* One end of a copy. */
struct end {
    CUdeviceptr address;
    enum side { EITHER, HOST, DEVICE } side; /* what the call's name promises */
    CUcontext context;                       /* NULL: the stream's */
    bool pageable;
};

struct copy {
    struct work work;
    struct end to, from;
    size_t bytes;
    char staged[]; /* what a pageable source held at the call */
};

static bool open_end(struct view *view, struct end end, size_t bytes)
{
    void *pointer = (void *)(uintptr_t)end.address;
    *view = (struct view){.host = pointer};
    return end.pageable || standin_open_view(view, end.context->ordinal, pointer, bytes, "a copy");
}

static void run_copy(struct work *work)
{
    struct copy *copy = (struct copy *)work;
    struct view to = {0}, from = {0};
    if (open_end(&to, copy->to, copy->bytes) && open_end(&from, copy->from, copy->bytes))
        memcpy(to.host, from.host, copy->bytes);
    standin_close_view(&to);
    standin_close_view(&from);
}

/* Also fills in the rest of `end`. */
static CUresult check_end(struct end *end, struct stream *stream, size_t bytes)
{
    enum memory_kind kind = memory_kind_of(end->address);
    end->context = end->context ? end->context : stream->context;
    end->pageable = kind == PAGEABLE && end->side != DEVICE && end->address;
    if (end->side == HOST && kind == DEVICE_MEMORY)
        return standin_violation(CUDA_ERROR_INVALID_VALUE, "%s: %#llx is not host memory",
                                 current_call, end->address);
    end->side = kind == PAGEABLE || kind == PINNED ? HOST : DEVICE;
    return end->pageable ? CUDA_SUCCESS
                         : check_range(end->context, end->address, bytes, current_call);
}

static void count_traffic(struct end to, struct end from, size_t bytes)
{
    if (to.side == DEVICE)
        standin_gauge_add(from.side == HOST ? BYTES_TO_DEVICE : BYTES_WITHIN_DEVICE,
                          (long long)bytes);
    else if (from.side == DEVICE)
        standin_gauge_add(BYTES_TO_HOST, (long long)bytes);
    standin_gauge_add(PAGEABLE_COPIES, to.pageable || from.pageable);
}

static CUresult start_copy(struct end to, struct end from, size_t bytes, CUstream handle,
                           bool synchronous)
{
    struct stream *stream;
    TRY(find_current_stream(handle, &stream));
    if (bytes == 0)
        return CUDA_SUCCESS;
    TRY(check_end(&to, stream, bytes));
    TRY(check_end(&from, stream, bytes));
    if (to.address < from.address + bytes && from.address < to.address + bytes)
        return standin_violation(CUDA_ERROR_INVALID_VALUE, "%s: source and destination overlap",
                                 current_call);
    if (synchronous)
        TRY(forbid_unsafe_call());
    if (to.pageable || from.pageable) {
        TRY(forbid_captured_stream(stream));
        TRY(forbid_implicit_join(stream));
        await_mark(stream_horizon(stream));
    }
    count_traffic(to, from, bytes);

    /* A copy from pageable memory returns once it is staged, before the data has landed. */
    bool stage = from.pageable && to.side == DEVICE;
    struct copy *copy = standin_work_new(sizeof *copy + (stage ? bytes : 0), run_copy);
    if (stage)
        from.address = (uintptr_t)memcpy(copy->staged, (void *)(uintptr_t)from.address, bytes);
    copy->to = to;
    copy->from = from;
    copy->bytes = bytes;
    TRY(submit_and_release(stream, &copy->work));

    bool within_devices = to.side == DEVICE && from.side == DEVICE;
    if (!stage && (to.pageable || from.pageable || (synchronous && !within_devices)))
        await_mark(stream_end(stream));
    return to.context->sticky_error;
}

static struct end anywhere(CUdeviceptr address) { return (struct end){address, .side = EITHER}; }
static struct end on_device(CUdeviceptr address) { return (struct end){address, .side = DEVICE}; }
static struct end on_host(const void *pointer)
{
    return (struct end){(uintptr_t)pointer, .side = HOST};
}

#define DEFINE_COPIES(SYNCHRONOUS, ASYNCHRONOUS, TO_TYPE, TO, FROM_TYPE, FROM)                \
    CUresult SYNCHRONOUS(TO_TYPE to, FROM_TYPE from, size_t bytes)                            \
    {                                                                                         \
        DRIVER_CALL();                                                                        \
        return start_copy(TO(to), FROM(from), bytes, CU_STREAM_LEGACY, true);                 \
    }                                                                                         \
    CUresult ASYNCHRONOUS(TO_TYPE to, FROM_TYPE from, size_t bytes, CUstream stream)          \
    {                                                                                         \
        DRIVER_CALL();                                                                        \
        return start_copy(TO(to), FROM(from), bytes, stream, false);                          \
    }

DEFINE_COPIES(cuMemcpy, cuMemcpyAsync, CUdeviceptr, anywhere, CUdeviceptr, anywhere)
DEFINE_COPIES(cuMemcpyHtoD, cuMemcpyHtoDAsync, CUdeviceptr, on_device, const void *, on_host)
DEFINE_COPIES(cuMemcpyDtoH, cuMemcpyDtoHAsync, void *, on_host, CUdeviceptr, on_device)
DEFINE_COPIES(cuMemcpyDtoD, cuMemcpyDtoDAsync, CUdeviceptr, on_device, CUdeviceptr, on_device)

/* The only copy that may cross devices here, so that no other does so by accident. */
CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                           CUcontext from_context, size_t bytes, CUstream stream)
{
    DRIVER_CALL();
    REQUIRE(to_context && from_context);
    return start_copy((struct end){to, DEVICE, .context = to_context},
                      (struct end){from, DEVICE, .context = from_context}, bytes, stream, false);
}

struct fill {
    struct work work;
    int device;
    void *address;
    size_t count, width;
    char value[4];
};

static void run_fill(struct work *work)
{
    struct fill *fill = (struct fill *)work;
    size_t bytes = fill->count * fill->width;
    struct view view;
    if (!standin_open_view(&view, fill->device, fill->address, bytes, "a fill"))
        return;
    memcpy(view.host, fill->value, fill->width);
    for (size_t done = fill->width; done < bytes; done *= 2)
        memcpy(view.host + done, view.host, done < bytes - done ? done : bytes - done);
    standin_close_view(&view);
}

static CUresult start_fill(CUdeviceptr address, const void *value, size_t width, size_t count,
                           CUstream handle)
{
    struct stream *stream;
    TRY(find_current_stream(handle, &stream));
    if (count == 0)
        return CUDA_SUCCESS;
    if (address % width)
        return standin_violation(CUDA_ERROR_INVALID_VALUE, "%s: %#llx is misaligned", current_call,
                                 address);
    REQUIRE(count <= SIZE_MAX / width);
    TRY(check_range(stream->context, address, count * width, current_call));
    struct fill *fill = standin_work_new(sizeof *fill, run_fill);
    fill->device = stream->context->ordinal;
    fill->address = (void *)(uintptr_t)address;
    fill->count = count;
    fill->width = width;
    memcpy(fill->value, value, width);
    return submit_and_release(stream, &fill->work);
}

/* The plain fills do not wait either. */
#define DEFINE_FILLS(PLAIN, ASYNCHRONOUS, TYPE)                                               \
    CUresult PLAIN(CUdeviceptr address, TYPE value, size_t count)                             \
    {                                                                                         \
        DRIVER_CALL();                                                                        \
        return start_fill(address, &value, sizeof value, count, CU_STREAM_LEGACY);            \
    }                                                                                         \
    CUresult ASYNCHRONOUS(CUdeviceptr address, TYPE value, size_t count, CUstream stream)     \
    {                                                                                         \
        DRIVER_CALL();                                                                        \
        return start_fill(address, &value, sizeof value, count, stream);                      \
    }

DEFINE_FILLS(cuMemsetD8, cuMemsetD8Async, unsigned char)
DEFINE_FILLS(cuMemsetD16, cuMemsetD16Async, unsigned short)
DEFINE_FILLS(cuMemsetD32, cuMemsetD32Async, unsigned)
