/* The fold on a GPU. `make ptx` compiles this file into pynccl/_devices/fold.ptx. */
#include "elements.h"

extern "C" __global__ void pynccl_fold(fold_job job)
{
    unsigned long long threads = (unsigned long long)gridDim.x * blockDim.x;
    fold_elements(job, (unsigned long long)blockIdx.x * blockDim.x + threadIdx.x, threads);
}
