/* Waiting cheaply. NCCL's kernels and proxy threads spin, each on a processor of its own. Here many
 * ranks share a few, so they sleep instead: for longer, the longer no kernel has moved. */
#include "runtime.h"

#define SHORTEST_NAP 20e-6
#define LONGEST_NAP 2e-3

static atomic_uint progress;

void note_progress(void) { progress++; }

int take_nap(void)
{
    static _Thread_local unsigned seen;
    static _Thread_local double seconds;
    if (seen != progress)
        seconds = 0;
    seen = progress;
    seconds = seconds < LONGEST_NAP ? 1.125 * seconds + SHORTEST_NAP : LONGEST_NAP;
    standin_sleep(seconds);
    return 0;
}
