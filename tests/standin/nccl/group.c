/* Groups record, and launch when the outermost one ends: on the caller's thread for blocking
 * communicators, and on a thread of their own for the others. */
#include "library.h"

#define BACKGROUND_DELAY 300e-6 /* so that a caller who does not poll really is too early */

struct group {
    struct call *calls;
    struct job **jobs;
    struct communicator **comms; /* each once, with a reference */
    size_t call_count, job_count, comm_count;
};

static _Thread_local struct group recorded;
static _Thread_local int depth;
static _Thread_local ncclResult_t poison;

void group_open(void) { depth++; }

void group_poison(ncclResult_t code)
{
    if (depth > 0 && !poison)
        poison = code;
}

static void add_comm(struct group *group, struct communicator *comm)
{
    for (size_t i = 0; i < group->comm_count; i++)
        if (group->comms[i] == comm)
            return;
    comm->references++;
    group->comms = standin_resize(group->comms, group->comm_count + 1, sizeof comm);
    group->comms[group->comm_count++] = comm;
}

static void add_job(struct group *group, struct job *job)
{
    add_comm(group, job->comm);
    group->jobs = standin_resize(group->jobs, group->job_count + 1, sizeof job);
    group->jobs[group->job_count++] = job;
}

static void free_group(struct group *group)
{
    for (size_t i = 0; i < group->job_count; i++)
        free(group->jobs[i]);
    for (size_t i = 0; i < group->comm_count; i++)
        communicator_release(group->comms[i]);
    free(group->calls);
    free(group->jobs);
    free(group->comms);
}

static ncclResult_t check_group(const struct group *group)
{
    for (size_t i = 0; i < group->comm_count; i++) {
        if (group->comms[i]->gone)
            return misuse(ncclInvalidUsage,
                          "a communicator was freed while a group held its calls");
        if (group->comms[i]->settings.blocking != group->comms[0]->settings.blocking)
            return refuse(ncclInvalidArgument, "a group mixes blocking and non-blocking calls");
    }
    for (size_t i = 0; i < group->job_count; i++)
        if (group->jobs[i]->makes_communicator && group->call_count)
            return misuse(ncclInvalidUsage, "a group mixes init with communication");
    return check_together(group->calls, group->call_count);
}

static ncclResult_t run_group(struct group *group)
{
    size_t launching = group->call_count ? group->comm_count : 0;
    ncclResult_t result = count_launching(group->comms, launching, +1);
    if (!result)
        result = run_jobs(group->jobs, group->job_count);
    for (size_t i = 0; i < launching && !result; i++)
        result = launch_calls(group->comms[i], group->calls, group->call_count);
    count_launching(group->comms, launching, -1);
    for (size_t i = 0; i < launching && !result; i++)
        await_launches(group->comms[i]);
    return result;
}

/* Only a non-blocking communicator remembers a failure of the host's. */
static void stick_error(struct group *group, ncclResult_t result)
{
    for (size_t i = 0; result && i < group->comm_count; i++)
        if (!group->comms[i]->settings.blocking)
            group->comms[i]->error = result;
}

static void *run_in_background(void *argument)
{
    struct group *group = argument;
    standin_sleep(BACKGROUND_DELAY);
    stick_error(group, run_group(group));
    for (size_t i = 0; i < group->comm_count; i++)
        group->comms[i]->background--;
    free_group(group);
    free(group);
    return NULL;
}

static ncclResult_t start_in_background(struct group *group)
{
    struct group *copy = standin_calloc(1, sizeof *copy);
    *copy = *group;
    for (size_t i = 0; i < group->comm_count; i++) {
        group->comms[i]->references++; /* the thread's own */
        group->comms[i]->background++;
    }
    *group = (struct group){.comm_count = copy->comm_count};
    group->comms = standin_calloc(copy->comm_count, sizeof *copy->comms);
    memcpy(group->comms, copy->comms, copy->comm_count * sizeof *copy->comms);
    standin_start_thread(run_in_background, copy);
    return ncclInProgress;
}

static ncclResult_t finish(struct group *group, ncclResult_t result)
{
    if (!result)
        result = check_group(group);
    if (result) {
        for (size_t i = 0; i < group->job_count; i++)
            if (group->jobs[i]->undo)
                group->jobs[i]->undo(group->jobs[i]);
        stick_error(group, result);
        return result;
    }
    if (group->comm_count == 0)
        return ncclSuccess;
    for (size_t i = 0; i < group->comm_count; i++) {
        struct job *job = connection_job(group->comms[i], group->calls, group->call_count);
        if (job)
            add_job(group, job);
    }
    if (!group->comms[0]->settings.blocking && (group->job_count || library_version >= 22300))
        return start_in_background(group);
    return run_group(group);
}

/* `site` is set for the program's own ncclGroupEnd. Otherwise the thread is in a call that has
 * already been counted. A planned stall strikes while the thread is inside the communicators. */
static ncclResult_t close_group(struct call_site *_Atomic *site)
{
    if (depth > 1) {
        ncclResult_t injected = site ? admit(site, "ncclGroupEnd") : ncclSuccess;
        depth--;
        return injected;
    }
    struct group group = recorded;
    ncclResult_t result = poison;
    recorded = (struct group){0};
    depth = 0;
    poison = ncclSuccess;

    for (size_t i = 0; i < group.comm_count; i++) {
        group.comms[i]->inside++;
        if (group.comms[i]->issuing++ > 0)
            result = misuse(ncclInvalidUsage, "two threads are using one communicator at once");
    }
    ncclResult_t injected = site ? admit(site, "ncclGroupEnd") : ncclSuccess;
    result = finish(&group, result ? result : injected);
    for (size_t i = 0; i < group.comm_count; i++) {
        group.comms[i]->issuing--;
        group.comms[i]->inside--;
    }
    free_group(&group);
    return result;
}

ncclResult_t group_close(void) { return close_group(NULL); }

ncclResult_t group_add_call(struct call call)
{
    group_open();
    add_comm(&recorded, call.comm);
    recorded.calls = standin_resize(recorded.calls, recorded.call_count + 1, sizeof call);
    recorded.calls[recorded.call_count++] = call;
    return group_close();
}

ncclResult_t group_add_job(struct job *job)
{
    group_open();
    add_job(&recorded, job);
    return group_close();
}

ncclResult_t ncclGroupStart(void)
{
    NCCL_CALL();
    group_open();
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void)
{
    static struct call_site *_Atomic site;
    if (depth == 0)
        return refuse(ncclInvalidUsage, "ncclGroupEnd without ncclGroupStart");
    return close_group(&site);
}
