/* Names and descriptions of the results that the stand-in gives, or that a test may inject. */
#include "driver.h"

#define RESULT(NAME, text) {CUDA_##NAME, "CUDA_" #NAME, text}

static const struct result {
    CUresult code;
    const char *name, *text;
} results[] = {
    RESULT(SUCCESS, "no error"),
    RESULT(ERROR_INVALID_VALUE, "invalid argument"),
    RESULT(ERROR_OUT_OF_MEMORY, "out of memory"),
    RESULT(ERROR_NOT_INITIALIZED, "initialization error"),
    RESULT(ERROR_DEINITIALIZED, "driver shutting down"),
    RESULT(ERROR_STUB_LIBRARY, "the driver is a stub library"),
    RESULT(ERROR_DEVICE_UNAVAILABLE, "the device is busy or unavailable"),
    RESULT(ERROR_NO_DEVICE, "no CUDA-capable device is detected"),
    RESULT(ERROR_INVALID_DEVICE, "invalid device ordinal"),
    RESULT(ERROR_INVALID_IMAGE, "device kernel image is invalid"),
    RESULT(ERROR_INVALID_CONTEXT, "invalid device context"),
    RESULT(ERROR_NO_BINARY_FOR_GPU, "no kernel image suits the device"),
    RESULT(ERROR_ECC_UNCORRECTABLE, "uncorrectable ECC error"),
    RESULT(ERROR_INVALID_PTX, "a PTX JIT compilation failed"),
    RESULT(ERROR_JIT_COMPILER_NOT_FOUND, "the PTX JIT compiler was not found"),
    RESULT(ERROR_UNSUPPORTED_PTX_VERSION, "unsupported PTX version"),
    RESULT(ERROR_INVALID_HANDLE, "invalid resource handle"),
    RESULT(ERROR_ILLEGAL_STATE, "the operation cannot be performed in the present state"),
    RESULT(ERROR_NOT_FOUND, "named symbol not found"),
    RESULT(ERROR_NOT_READY, "device not ready"),
    RESULT(ERROR_ILLEGAL_ADDRESS, "an illegal memory access was encountered"),
    RESULT(ERROR_CONTEXT_IS_DESTROYED, "context is destroyed"),
    RESULT(ERROR_HOST_MEMORY_ALREADY_REGISTERED, "the memory is already registered"),
    RESULT(ERROR_MISALIGNED_ADDRESS, "misaligned address"),
    RESULT(ERROR_LAUNCH_FAILED, "unspecified launch failure"),
    RESULT(ERROR_NOT_PERMITTED, "operation not permitted"),
    RESULT(ERROR_NOT_SUPPORTED, "operation not supported"),
    RESULT(ERROR_SYSTEM_NOT_READY, "system not yet initialized"),
    RESULT(ERROR_SYSTEM_DRIVER_MISMATCH, "the display driver and the CUDA driver do not match"),
    RESULT(ERROR_STREAM_CAPTURE_UNSUPPORTED, "operation not permitted when stream is capturing"),
    RESULT(ERROR_STREAM_CAPTURE_INVALIDATED, "an earlier error invalidated the capture"),
    RESULT(ERROR_STREAM_CAPTURE_MERGE, "the operation would merge two captures"),
    RESULT(ERROR_STREAM_CAPTURE_UNMATCHED, "the capture began in another stream"),
    RESULT(ERROR_STREAM_CAPTURE_UNJOINED, "the capture has unjoined work"),
    RESULT(ERROR_STREAM_CAPTURE_ISOLATION, "a capture would depend on uncaptured work"),
    RESULT(ERROR_STREAM_CAPTURE_IMPLICIT, "the legacy stream would depend on a capture"),
    RESULT(ERROR_CAPTURED_EVENT, "the event was last recorded in a capture"),
    RESULT(ERROR_STREAM_CAPTURE_WRONG_THREAD, "the capture began in another thread"),
    RESULT(ERROR_UNKNOWN, "unknown error"),
};

static struct result find_result(CUresult code)
{
    for (size_t i = 0; i < LENGTH(results); i++)
        if (results[i].code == code)
            return results[i];
    return (struct result){0};
}

CUresult cuGetErrorName(CUresult code, const char **name)
{
    *name = find_result(code).name;
    return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult code, const char **text)
{
    *text = find_result(code).text;
    return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
