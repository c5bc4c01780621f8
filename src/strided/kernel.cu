/* The strided copy on a GPU. `make ptx` compiles this file into pynccl/_devices/strided.ptx. */
#include "units.h"

extern "C" __global__ void pynccl_strided_copy(strided_job job)
{
    unsigned long long threads = (unsigned long long)gridDim.x * blockDim.x;
    unsigned long long thread = (unsigned long long)blockIdx.x * blockDim.x + threadIdx.x;
    strided_copy_units(&job, blockIdx.y, thread, threads);
}
