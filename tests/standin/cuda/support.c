/* Small tools that both libraries use. */
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <time.h>

#include "driver.h"

long long standin_setting(const char *variable, long long otherwise)
{
    const char *text = getenv(variable);
    if (!text || !*text)
        return otherwise;
    char *end;
    long long value = strtoll(text, &end, 10);
    if (*end) {
        fprintf(stderr, "stand-in GPU: %s must be an integer\n", variable);
        abort();
    }
    return value;
}

static void *or_abort(void *memory)
{
    if (!memory) {
        fputs("stand-in GPU: the host is out of memory\n", stderr);
        abort();
    }
    return memory;
}

void *standin_calloc(size_t count, size_t size)
{
    return or_abort(calloc(count ? count : 1, size));
}

void *standin_resize(void *array, size_t count, size_t size)
{
    size_t capacity = 8; /* a power of two, so that growing by one seldom moves the array */
    while (capacity < count)
        capacity *= 2;
    return or_abort(reallocarray(array, capacity, size));
}

/* SplitMix64's output function. */
uint64_t standin_mix(uint64_t value)
{
    value += 0x9e3779b97f4a7c15u;
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9u;
    value = (value ^ value >> 27) * 0x94d049bb133111ebu;
    return value ^ value >> 31;
}

void standin_sleep(double seconds)
{
    struct timespec left = {.tv_sec = (time_t)seconds};
    left.tv_nsec = (long)((seconds - (double)left.tv_sec) * 1e9);
    while (nanosleep(&left, &left) && errno == EINTR)
        continue;
}

/* No byte is zero, and any float made of them is huge or NaN, so garbage never looks right. */
void standin_scribble(void *memory, size_t bytes)
{
    static atomic_uint_fast64_t uses;
    uint64_t word = standin_mix(machine.seed + uses++) | 0x7878787878787878u;
    char *start = memory;
    size_t done = bytes < sizeof word ? bytes : sizeof word;
    if (done)
        memcpy(start, &word, done);
    while (done < bytes) {
        size_t step = done < 16384 ? done : 16384;
        step = step < bytes - done ? step : bytes - done;
        memcpy(start + done, start, step);
        done += step;
    }
}

/* The thread is detached, and leaves signals to the program's own threads. */
void standin_start_thread(void *(*function)(void *), void *argument)
{
    sigset_t all, before;
    sigfillset(&all);
    sigdelset(&all, SIGSEGV);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    if (pthread_create(&thread, NULL, function, argument)) {
        fputs("stand-in GPU: cannot start a thread\n", stderr);
        abort();
    }
    pthread_setname_np(thread, "standin");
    pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}
