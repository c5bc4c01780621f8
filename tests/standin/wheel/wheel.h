/* What the emulated CUDA runtime (runtime/) and the emulated kernels (kernels/) share. */
#ifndef STANDIN_WHEEL_H
#define STANDIN_WHEEL_H

#include "../bridge.h"

/* Both end the process, so that a gap in the emulation cannot pass for something that NCCL did. */
_Noreturn void not_emulated(const char *what);
_Noreturn void unexpected(const char *condition, const char *file, int line);

#define EXPECT(condition) ((condition) ? (void)0 : unexpected(#condition, __FILE__, __LINE__))

void note_progress(void);
int take_nap(void); /* also stands in for sched_yield */

extern const int emulated_release; /* the one that the kernels were compiled for */

/* `ids` is NCCL's table ncclDevFuncRowToId. */
void learn_functions(const int *ids, size_t count);

void run_kernel(int device, const void *arguments, unsigned blocks);

struct one_rank_arguments {
    int type; /* ncclDataType_t */
    void *output, *input;
    size_t count;
    uint64_t scale;
    bool scale_is_pointer;
};

void run_one_rank_kernel(int device, const struct one_rank_arguments *arguments, unsigned blocks);

#endif
