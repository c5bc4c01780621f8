/* Waiting for an event, without the GIL. On a GPU, cuEventSynchronize would hear neither a deadline
 * nor Ctrl-C, so this asks again and again.
 *
 * The shortest sleep lasts some 60 µs, by which a wait may then end late. So a wait stays awake
 * until that is a small part of it, and afterwards sleeps for a small part of it at a time. */
#include "core.h"

#include <sched.h>
#include <time.h>

#define SPIN_SECONDS 200e-6
#define AWAKE_SECONDS 10e-3
#define SLOW_YIELD_SECONDS 1e-3
#define SECONDS_WITHOUT_YIELD 0.1
#define NAPS_PER_WAIT 128
#define LONGEST_NAP 500e-6

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

/* Returns false if a signal has come. */
static bool pause_after(double waited)
{
    static _Thread_local double no_yield_until;
    if (waited < SPIN_SECONDS)
        return true;
    /* NCCL's own threads may need this processor. But a busy program would get a whole time slice
     * at each yield, and then a nap ends sooner. */
    double time = now();
    if (waited < AWAKE_SECONDS && time > no_yield_until) {
        sched_yield();
        if (now() - time > SLOW_YIELD_SECONDS)
            no_yield_until = now() + SECONDS_WITHOUT_YIELD;
        return true;
    }
    double nap = waited / NAPS_PER_WAIT < LONGEST_NAP ? waited / NAPS_PER_WAIT : LONGEST_NAP;
    return !nanosleep(&(struct timespec){.tv_nsec = 1 + (long)(1e9 * nap)}, NULL);
}

/* Runtime.wait_event(event, seconds, waited) */
PyObject *wait_event(PyObject *object, PyObject *const *args, Py_ssize_t n)
{
    Runtime *runtime = (Runtime *)object;
    if (!expect(n, 3))
        return NULL;
    void *event = PyLong_AsVoidPtr(args[0]);
    double seconds = PyFloat_AsDouble(args[1]), waited = PyFloat_AsDouble(args[2]);
    if (PyErr_Occurred())
        return NULL;

    bool pushed = false;
    int code = -1;
    Py_BEGIN_ALLOW_THREADS
    if (!runtime->forked && !runtime->context) {
        code = runtime->pyncclHostEventWait(event, seconds) ? 0 : CUDA_NOT_READY;
    } else if (!runtime->forked && !(code = enter_device(runtime, &pushed))) {
        double began = now(), since;
        do
            code = query_beside_captures(runtime, event);
        while (code == CUDA_NOT_READY && (since = now() - began) < seconds && pause_after(waited + since));
    }
    leave_device(runtime, pushed);
    Py_END_ALLOW_THREADS
    if (code != CUDA_NOT_READY && !check(runtime, "cuEventQuery", code))
        return NULL;
    return PyBool_FromLong(!code);
}
