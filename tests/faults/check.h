/* What the programs that drive the engine without Python share. */
#include <stdio.h>
#include <stdlib.h>

#include "fold/fold.h"
#include "host/engine.h"

#define CHECK(condition)                                            \
    do {                                                            \
        if (!(condition)) {                                         \
            fprintf(stderr, "line %d: %s\n", __LINE__, #condition); \
            exit(1);                                                \
        }                                                           \
    } while (0)

static const struct patience patience = {.seconds = 30};

static struct op op_of(enum kind kind, const void *in, void *out, size_t count, int peer)
{
    return (struct op){.kind = kind, .in = in, .out = out, .count = count, .type = FOLD_I64,
                       .peer = peer};
}
