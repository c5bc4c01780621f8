/* The fold on a CPU, in the widest vector code that the processor turns out to have. */
#ifndef PYNCCL_FOLD_H
#define PYNCCL_FOLD_H

#include <stdbool.h>
#include <stddef.h>

#include "job.h"

/* out[i] = rows[0][i] op rows[1][i] op ... for i below count. `out` may be one of the rows. */
void fold(int type, int op, void *out, const void *const *rows, int n, size_t count, double scale);

/* Runs a job as the GPU kernel would. */
void fold_run_job(const struct fold_job *job);

bool fold_supports(int type, int op);
size_t fold_type_size(int type);

/* "avx512", "avx2" or "baseline". PYNCCL_VECTOR can ask for less than the processor has. */
const char *fold_vector_code(void);

#endif
