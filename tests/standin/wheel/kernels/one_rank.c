/* On one rank a collective is a copy. Only a scaled sum needs a kernel [oneRankReduce]. */
#include "kernels.h"

void run_one_rank_kernel(int device, const struct one_rank_arguments *arguments, unsigned blocks)
{
    struct reduction reduction = {SCALE_THEN_SUM, arguments->type, arguments->scale};
    size_t width = type_bytes(reduction.type), count = arguments->count;
    if (arguments->scale_is_pointer)
        read_device(device, &reduction.argument, (void *)arguments->scale, width);

    /* Each block takes an equal share. 2.28 rounds it down first, and so can miss the end. */
    size_t share = NCCL_RELEASE < 22900 ? count / blocks : divide_up(count, blocks);
    count = smaller(count, blocks * round_up(share, 16 / width));

    char *values = standin_calloc(count, width);
    read_device(device, values, arguments->input, count * width);
    scale_input(reduction, values, count);
    write_device(device, arguments->output, values, count * width);
    free(values);
}
