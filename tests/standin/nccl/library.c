/* The version, and errors. */
#include <stdarg.h>
#include <stdio.h>

#include "library.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char last_error[512]; /* one for the process, and never cleared */

static ncclResult_t report(ncclResult_t code, bool violation, const char *format, va_list arguments)
{
    char message[sizeof last_error];
    vsnprintf(message, sizeof message, format, arguments);
    if (violation)
        standin_violation(0, "%s", message);
    if (!standin_forked()) {
        pthread_mutex_lock(&lock);
        strcpy(last_error, message);
        pthread_mutex_unlock(&lock);
    }
    group_poison(code);
    return code;
}

ncclResult_t refuse(ncclResult_t code, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    report(code, false, format, arguments);
    va_end(arguments);
    return code;
}

ncclResult_t misuse(ncclResult_t code, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    report(code, true, format, arguments);
    va_end(arguments);
    return code;
}

ncclResult_t admit(struct call_site *_Atomic *site, const char *function)
{
    if (standin_forked())
        return misuse(ncclUnhandledCudaError, "%s in a forked child", function);
    int injected = standin_enter(site, function);
    return injected ? refuse(injected, "%s: injected failure", function) : ncclSuccess;
}

ncclResult_t ncclGetVersion(int *version)
{
    RETURN_IF_FAULT_INJECTED();
    if (!version)
        return ncclInvalidArgument;
    *version = library_version;
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result)
{
    switch (result) {
    case ncclSuccess: return "no error";
    case ncclUnhandledCudaError:
        return "unhandled cuda error (run with NCCL_DEBUG=INFO for details)";
    case ncclSystemError: return "unhandled system error (run with NCCL_DEBUG=INFO for details)";
    case ncclInternalError:
        return "internal error - please report this issue to the NCCL developers";
    case ncclInvalidArgument: return "invalid argument (run with NCCL_DEBUG=WARN for details)";
    case ncclInvalidUsage: return "invalid usage (run with NCCL_DEBUG=WARN for details)";
    case ncclRemoteError: return "remote process exited or there was a network error";
    case ncclInProgress: return "NCCL operation in progress";
    default:
        return result == ncclTimeout && library_version >= 23003 ? "timeout"
                                                                 : "unknown result code";
    }
}

const char *ncclGetLastError(ncclComm_t handle)
{
    (void)handle;
    return last_error;
}
