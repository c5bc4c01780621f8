/* A GPU runs the blocks of a kernel, and the warps of a block, at the same time. Here each is a
 * coroutine on the stream's thread, which runs until it has to wait. */
#include <ucontext.h>

#include "kernels.h"

#define STACK_BYTES (64 << 10)

struct coroutine {
    ucontext_t own, parent;
    void (*function)(void *, int);
    void *argument;
    int index;
    bool finished;
    char stack[STACK_BYTES];
};

static _Thread_local struct coroutine *running;

void let_others_run(void)
{
    if (running)
        swapcontext(&running->own, &running->parent);
    else
        take_nap();
}

static void enter(void)
{
    struct coroutine *self = running;
    self->function(self->argument, self->index);
    self->finished = true;
    note_progress();
}

static struct coroutine *create(void (*function)(void *, int), void *argument, int index)
{
    struct coroutine *coroutine = malloc(sizeof *coroutine);
    EXPECT(coroutine && !getcontext(&coroutine->own));
    coroutine->function = function;
    coroutine->argument = argument;
    coroutine->index = index;
    coroutine->finished = false;
    coroutine->own.uc_stack = (stack_t){.ss_sp = coroutine->stack, .ss_size = STACK_BYTES};
    coroutine->own.uc_link = &coroutine->parent;
    makecontext(&coroutine->own, enter, 0);
    return coroutine;
}

/* Runs it until it waits or ends, and says whether it has ended. */
static bool resume(struct coroutine *coroutine)
{
    struct coroutine *parent = running;
    running = coroutine;
    swapcontext(&coroutine->parent, &coroutine->own);
    running = parent;
    return coroutine->finished;
}

void run_side_by_side(int count, void (*function)(void *argument, int index), void *argument)
{
    if (count == 1) {
        function(argument, 0);
        return;
    }
    struct coroutine **coroutines = standin_calloc(count, sizeof *coroutines);
    for (int i = 0; i < count; i++)
        coroutines[i] = create(function, argument, i);
    for (int left = count; left > 0;) {
        for (int i = 0; i < count; i++) {
            if (coroutines[i] && resume(coroutines[i])) {
                free(coroutines[i]);
                coroutines[i] = NULL;
                left--;
            }
        }
        if (left > 0)
            let_others_run();
    }
    free(coroutines);
}
