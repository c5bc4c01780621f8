/* Compiled once for each version of NCCL that a test asks for. */
#include "library.h"

#ifndef STANDIN_NCCL_VERSION
#define STANDIN_NCCL_VERSION NCCL_VERSION_CODE
#endif

const int library_version = STANDIN_NCCL_VERSION;
