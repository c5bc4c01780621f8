/* The part of the CUDA runtime that NCCL calls, on top of the stand-in driver.
 *
 * Each function has CUDA's own name and prototype, and redirect.c finds it by that name. The
 * runtime's error codes and handles are the driver's. */
#ifndef STANDIN_RUNTIME_H
#define STANDIN_RUNTIME_H

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#pragma GCC visibility push(default)
#include <cuda_runtime_api.h>

int ncclGetVersion(int *version);
int ncclMemAlloc(void **pointer, size_t bytes);
int pncclMemAlloc(void **pointer, size_t bytes); /* NCCL exports each function under two names */
#pragma GCC visibility pop

#include "../wheel.h"

#define TRY(call)                                                                             \
    do {                                                                                      \
        int failed = (call);                                                                  \
        if (failed)                                                                           \
            return failed;                                                                    \
    } while (0)

static inline void leave_nccl(bool *before) { standin_work_for_nccl(*before); }

/* Until the enclosing block is left, the driver neither counts calls nor plays faults. */
#define ON_BEHALF_OF_NCCL()                                                                   \
    bool before __attribute__((cleanup(leave_nccl))) = standin_work_for_nccl(true)

/* The first line of a function that needs a context. The runtime makes one current by itself. */
#define RUNTIME_CALL()                                                                        \
    ON_BEHALF_OF_NCCL();                                                                      \
    TRY(ensure_context())

/* Defines a function that only passes its arguments on to the driver. */
#define FORWARD(name, parameters, call)                                                       \
    cudaError_t name parameters                                                               \
    {                                                                                         \
        RUNTIME_CALL();                                                                       \
        return (int)call;                                                                     \
    }

/* ---- device.c ---- */

int ensure_context(void);
CUresult get_device_attribute(int *value, CUdevice_attribute attribute, CUdevice device);

/* ---- streams.c ---- */

/* Queues `work` on a stream of the current device, and releases it. */
int launch_work(cudaStream_t handle, struct work *work);

/* ---- memory.c ---- */

extern _Thread_local bool allocating_for_user; /* inside ncclMemAlloc */

CUresult get_pointer_attribute(void *data, CUpointer_attribute attribute, CUdeviceptr address);

/* ---- redirect.c ---- */

const char *kernel_name(const void *function);

#endif
