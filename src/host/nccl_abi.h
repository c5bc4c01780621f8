/* The part of NCCL's binary interface that the host library speaks. */
#ifndef PYNCCL_NCCL_ABI_H
#define PYNCCL_NCCL_ABI_H

#define EXPORT __attribute__((visibility("default")))

typedef struct { unsigned char internal[128]; } ncclUniqueId;

typedef enum {
    ncclSuccess,
    ncclUnhandledCudaError,
    ncclSystemError,
    ncclInternalError,
    ncclInvalidArgument,
    ncclInvalidUsage,
    ncclRemoteError,
    ncclInProgress,
    ncclTimeout,
} ncclResult_t;

#endif
