/* The fold on a GPU. `make ptx` compiles this file into pynccl/_devices/fold.ptx.
 *
 * A row is a head, a body of whole aligned packets, and a tail. The head and the tail go element by
 * element. If the rows and `out` are not aligned alike, it is all head. */
#include "elements.h"
#include "packets.h"

extern "C" __global__ void pynccl_fold(fold_job job)
{
    typedef unsigned long long size;
    const size thread = (size)blockIdx.x * blockDim.x + threadIdx.x;
    const size threads = (size)gridDim.x * blockDim.x;

    const int shift = __ffs(element_bytes(job.type)) - 1; /* from elements to bytes */
    const size bytes = job.count << shift;
    const size apart = ((size)job.out - (size)job.rows) | (job.n > 1 ? job.stride : 0);
    size head = -(size)job.rows % PACKET_BYTES;
    if (apart % PACKET_BYTES || head >> shift << shift != head || head > bytes)
        head = bytes;
    const size tail = bytes - (bytes - head) % PACKET_BYTES; /* where it starts */

    fold_packets(job, head + thread * PACKET_BYTES, threads * PACKET_BYTES, tail);
#pragma unroll 1
    for (int end = 0; end < 2; end++) {
        job.count = (end ? bytes : head) >> shift;
        fold_elements(job, (end ? tail >> shift : 0) + thread, threads);
    }
}
