/* Casts and operators on a GPU. `make ptx` compiles this file into pynccl/_devices/elementwise.ptx. */
#include "lanes.h"

extern "C" __global__ void pynccl_elementwise(elementwise_job job)
{
    unsigned long long threads = (unsigned long long)gridDim.x * blockDim.x;
    unsigned long long thread = (unsigned long long)blockIdx.x * blockDim.x + threadIdx.x;
    run_lanes(job, thread, threads);
}
