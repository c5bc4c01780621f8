/* When a launched kernel starts, beside those of other communicators on its device.
 *
 * Without the implicit launch order, a device has room for one communicator's kernel, and whichever
 * is ready first gets it. With that order, kernels start as they were launched, and run together. */
#include "library.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;

static struct device {
    struct turn *unstarted; /* in the order of their launches */
    int running;            /* of those that are not ordered; several ranks may share a device */
    ncclUniqueId owner;
    atomic_int launching; /* threads */
} devices[MAX_DEVICES];

void turn_take(struct turn *turn, struct communicator *comm)
{
    turn->comm = comm;
    if (!comm->settings.implicit_order)
        return;
    pthread_mutex_lock(&lock);
    struct turn **link = &devices[comm->device].unstarted;
    while (*link)
        link = &(*link)->next;
    *link = turn;
    pthread_mutex_unlock(&lock);
}

static void leave_line(struct turn *turn)
{
    struct turn **link = &devices[turn->comm->device].unstarted;
    while (*link && *link != turn)
        link = &(*link)->next;
    if (*link)
        *link = turn->next;
    pthread_cond_broadcast(&changed);
}

void turn_await(struct turn *turn)
{
    struct communicator *comm = turn->comm;
    if (!comm)
        return;
    struct device *device = &devices[comm->device];
    pthread_mutex_lock(&lock);
    if (comm->settings.implicit_order) {
        while (device->unstarted != turn)
            pthread_cond_wait(&changed, &lock);
        leave_line(turn);
    } else {
        while (device->running && memcmp(&device->owner, &comm->id, sizeof comm->id))
            pthread_cond_wait(&changed, &lock);
        device->owner = comm->id;
        device->running++;
        turn->running = true;
    }
    pthread_mutex_unlock(&lock);
}

/* Also for a kernel that never ran, because its context was broken. */
void turn_end(struct turn *turn)
{
    if (!turn->comm)
        return;
    pthread_mutex_lock(&lock);
    devices[turn->comm->device].running -= turn->running;
    leave_line(turn);
    pthread_mutex_unlock(&lock);
}

/* NCCL notices only now and then that two threads race. Here, any overlap is noticed. */
ncclResult_t count_launching(struct communicator *const *comms, size_t count, int change)
{
    bool counted[MAX_DEVICES] = {0}, raced = false;
    for (size_t i = 0; i < count; i++) {
        int device = comms[i]->device;
        if (comms[i]->settings.implicit_order && !counted[device]) {
            counted[device] = true;
            raced |= atomic_fetch_add(&devices[device].launching, change) > 0 && change > 0;
        }
    }
    if (raced && standin_setting("NCCL_LAUNCH_RACE_FATAL", 1))
        return refuse(ncclInvalidUsage, "host threads are racing to launch on one device");
    return ncclSuccess;
}
