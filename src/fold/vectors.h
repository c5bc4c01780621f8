/* For plain loops that the compiler is to vectorize, once for each instruction set. */
#ifndef PYNCCL_FOLD_VECTORS_H
#define PYNCCL_FOLD_VECTORS_H

#include <stddef.h>

/* The result is an input or lies apart from all of them, so no iteration depends on another. */
#ifdef __clang__
#define FOR_EACH(i, count) \
    _Pragma("clang loop vectorize(assume_safety)") for (size_t i = 0; i < (count); i++)
#else
#define FOR_EACH(i, count) _Pragma("GCC ivdep") for (size_t i = 0; i < (count); i++)
#endif

#define TARGET_baseline /* SSE2 on x86-64, NEON on aarch64 */
#define TARGET_avx2 __attribute__((target("avx2,f16c")))
#define TARGET_avx512 __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl")))

#endif
