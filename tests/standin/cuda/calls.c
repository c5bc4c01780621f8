/* What tests see and steer: a counter and a planned fault per call, gauges, and violations. */
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "driver.h"

#define NAME_BYTES 48
#define MAX_SITES 512

struct fault {
    int code;          /* to fail with, or 0 */
    int stall_ms;      /* before the call goes on or fails; negative: until resumed */
    int skip, repeats; /* let `skip` calls pass, then strike `repeats` (negative: all) */
};

struct call_site {
    char name[NAME_BYTES];
    atomic_llong count;
    atomic_bool armed;
    struct fault fault;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct call_site sites[MAX_SITES];
static atomic_int site_count, resumptions, stalled_threads;
static atomic_llong gauges[GAUGES];
static char violations[16384];
static _Thread_local bool working_for_nccl;

bool standin_work_for_nccl(bool on)
{
    bool before = working_for_nccl;
    working_for_nccl = on;
    return before;
}

/* cuMemAlloc_v2 is known to tests as cuMemAlloc. */
static struct call_site *find_site(const char *function)
{
    char name[NAME_BYTES];
    snprintf(name, sizeof name, "%.*s", (int)strcspn(function, "_"), function);
    pthread_mutex_lock(&lock);
    int index = 0;
    while (index < site_count && strcmp(sites[index].name, name))
        index++;
    if (index == MAX_SITES)
        abort();
    if (index == site_count) {
        strcpy(sites[index].name, name);
        site_count++;
    }
    pthread_mutex_unlock(&lock);
    return &sites[index];
}

static void stall(int milliseconds, int resumptions_before)
{
    stalled_threads++;
    for (long waited = 0; milliseconds < 0 || waited < milliseconds; waited++) {
        if (resumptions != resumptions_before)
            break;
        standin_sleep(1e-3);
    }
    stalled_threads--;
}

int standin_enter(struct call_site *_Atomic *cache, const char *function)
{
    if (working_for_nccl)
        return 0;
    if (standin_forked())
        return 0; /* the lock may have been held at the fork, and the call fails anyway */
    struct call_site *site = *cache;
    if (!site)
        *cache = site = find_site(function);
    site->count++;
    if (!site->armed)
        return 0;

    struct fault fault = {0};
    pthread_mutex_lock(&lock);
    int resumptions_before = resumptions;
    if (site->fault.skip > 0) {
        site->fault.skip--;
    } else if (site->armed) {
        fault = site->fault;
        if (site->fault.repeats > 0)
            site->armed = --site->fault.repeats > 0;
    }
    pthread_mutex_unlock(&lock);
    if (fault.stall_ms)
        stall(fault.stall_ms, resumptions_before);
    return fault.code;
}

int standin_violation(int code, const char *format, ...)
{
    char message[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    dprintf(STDERR_FILENO, "stand-in GPU violation (pid %d): %s\n", (int)getpid(), message);
    if (standin_forked())
        return code;

    pthread_mutex_lock(&lock);
    size_t used = strlen(violations);
    snprintf(violations + used, sizeof violations - used, "%s\n", message);
    pthread_mutex_unlock(&lock);
    return code;
}

void standin_gauge_add(enum gauge gauge, long long amount)
{
    if (!working_for_nccl)
        gauges[gauge] += amount;
}

/* ---- Called from controls.py. ---- */
#pragma GCC visibility push(default)

long long standin_gauge(int gauge) { return gauges[gauge]; }

/* The name of the index-th call that has been made, or NULL after the last. */
const char *standin_call_count(int index, long long *count)
{
    if (index >= site_count)
        return NULL;
    *count = sites[index].count;
    return sites[index].name;
}

void standin_plan_fault(const char *name, int code, int stall_ms, int skip, int repeats)
{
    struct call_site *site = find_site(name);
    pthread_mutex_lock(&lock);
    site->fault = (struct fault){code, stall_ms, skip, repeats};
    site->armed = repeats != 0;
    pthread_mutex_unlock(&lock);
}

void standin_clear_faults(void)
{
    pthread_mutex_lock(&lock);
    for (int index = 0; index < site_count; index++)
        sites[index].armed = false;
    resumptions++;
    pthread_mutex_unlock(&lock);
}

int standin_stalled_threads(void) { return stalled_threads; }

void standin_take_violations(char *lines, size_t capacity)
{
    pthread_mutex_lock(&lock);
    snprintf(lines, capacity, "%s", violations);
    violations[0] = '\0';
    pthread_mutex_unlock(&lock);
}

#pragma GCC visibility pop

/* STANDIN_FAULTS holds words of the form name:code:stall_ms:skip:repeats. */
__attribute__((constructor)) static void plan_faults_of_environment(void)
{
    const char *text = getenv("STANDIN_FAULTS");
    while (text && *text) {
        char name[NAME_BYTES];
        struct fault fault;
        int length;
        if (sscanf(text, "%47[^:]:%d:%d:%d:%d %n", name, &fault.code, &fault.stall_ms, &fault.skip,
                   &fault.repeats, &length) != 5) {
            fputs("stand-in GPU: STANDIN_FAULTS takes name:code:stall_ms:skip:repeats\n", stderr);
            abort();
        }
        standin_plan_fault(name, fault.code, fault.stall_ms, fault.skip, fault.repeats);
        text += length;
    }
}
