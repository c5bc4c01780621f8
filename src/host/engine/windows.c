/* Registered memory. A rank offers input that lies in one of its windows, and the others map that
 * window and read the input where it is: no copy into a slot, and no system call after the first.
 *
 * They map it read-only, so no rank can write to another's array. The mapping is the reader's own,
 * also between threads, so it stays valid whatever the owner does. But an owner that gives up may
 * change the bytes. It says so first, and readers look for that before they trust what they read. */
#include <fcntl.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "shared.h"

#define MOST_MAPPINGS 16384 /* a quarter of what Linux has long allowed a process */

static _Atomic int mappings;

/* ---- The owner ---- */

struct window {
    struct region region; /* the whole allocation, whichever part was registered */
    size_t registrations;
};

bool engine_register(struct comm *comm, const void *memory, struct window **window)
{
    struct window wanted = {0}, *made, **found;
    *window = NULL;
    if (comm->size == 1 || !find_region(memory, &wanted.region))
        return true;
    if (!(made = malloc(sizeof *made)))
        return false;
    *made = wanted;
    found = tsearch(made, &comm->windows, compare_addresses);
    if (!found || *found != made)
        free(made);
    if (!found)
        return false;
    *window = *found;
    if (!(*window)->registrations++)
        use_huge_pages(&wanted.region);
    comm->windows_refused = false;
    return true;
}

static void unmap(void *mapping)
{
    const struct region *region = mapping;
    munmap((void *)region->address, region->bytes);
    free(mapping);
    mappings--;
}

static void unmap_windows_of(struct peer *peer)
{
    tdestroy(peer->mappings, unmap);
    peer->mappings = NULL;
}

/* The others are likely to be ending theirs too. Any that they keep is mapped again when needed. */
void engine_deregister(struct comm *comm, struct window *window)
{
    if (!window || --window->registrations)
        return;
    tdelete(window, &comm->windows, compare_addresses);
    free(window);
    comm->windows_ended++;
    for (int rank = 0; rank < comm->size; rank++)
        unmap_windows_of(&comm->peers[rank]);
}

void end_windows(struct comm *comm)
{
    tdestroy(comm->windows, free);
    for (int rank = 0; comm->peers && rank < comm->size; rank++)
        unmap_windows_of(&comm->peers[rank]);
}

/* Returns whether the buffer can be offered, and is long enough to gain by it. */
bool find_in_window(const struct comm *comm, const char *memory, size_t bytes, struct place *place)
{
    struct region key = {.address = (uintptr_t)memory, .bytes = 1};
    struct region **found;
    if (bytes < DIRECT_FROM_BYTES || comm->windows_refused ||
        !(found = tfind(&key, &comm->windows, compare_addresses)))
        return false;
    *place = (struct place){**found, key.address - (*found)->address, comm->windows_ended};
    return bytes <= place->window.bytes - place->start;
}

/* ---- The readers ---- */

/* The kernel lets only the same user open another process's descriptor. The owner may have given up
 * and closed it, or be in another pid namespace, so the number could stand for any file. O_PATH
 * lets us see which without opening it. */
static int open_window(const struct comm *comm, int rank, const struct region *window)
{
    char path[64];
    struct stat file, memfd;
    snprintf(path, sizeof path, "/proc/%d/fd/%d", LOAD(comm->members[rank].pid), window->fd);
    int link = open(path, O_PATH | O_CLOEXEC), fd = -1;
    if (link < 0)
        return -1;
    snprintf(path, sizeof path, "/proc/self/fd/%d", link);
    if (!fstat(link, &file) && !fstat(comm->segment->fd, &memfd) && file.st_dev == memfd.st_dev &&
        file.st_ino == window->inode)
        fd = open(path, O_RDONLY | O_CLOEXEC);
    close(link);
    return fd;
}

static int compare_offsets(const void *first, const void *second)
{
    const struct region *a = first, *b = second;
    if (a->inode != b->inode)
        return a->inode < b->inode ? -1 : 1;
    return (a->offset > b->offset) - (a->offset < b->offset);
}

static struct region **map_window(struct comm *comm, int rank, const struct region *window)
{
    int fd = mappings < MOST_MAPPINGS ? open_window(comm, rank, window) : -1;
    if (fd < 0)
        return NULL;
    void *memory = map_region(fd, window->offset, window->bytes, PROT_READ);
    close(fd);
    if (!memory)
        return NULL;
    madvise(memory, window->bytes, MADV_DONTFORK);
    struct region *mapping = malloc(sizeof *mapping), **found = NULL;
    if (mapping) {
        *mapping = *window;
        mapping->address = (uintptr_t)memory;
        found = tsearch(mapping, &comm->peers[rank].mappings, compare_offsets);
    }
    if (!found) {
        munmap(memory, window->bytes);
        free(mapping);
    }
    mappings += found != NULL;
    return found;
}

/* Where this process can read what `rank` has offered, or NULL if the system refuses. */
const char *map_place(struct comm *comm, int rank, const struct place *place)
{
    struct peer *peer = &comm->peers[rank];
    if (peer->windows_ended != place->windows_ended)
        unmap_windows_of(peer);
    peer->windows_ended = place->windows_ended;
    struct region **found = tfind(&place->window, &peer->mappings, compare_offsets);
    if (!found && !(found = map_window(comm, rank, &place->window)))
        return NULL;
    return (const char *)(*found)->address + place->start;
}

/* Fails unless all that has been read from `rank` so far is good. A rank that dies changes nothing
 * in its window, so only one that says that it has gone matters here. */
enum failure confirm_read(struct comm *comm, int rank)
{
    fence();
    bool present = LOAD(comm->members[rank].presence) == PRESENT;
    if (LOAD(comm->abort)) /* asked second, since this rank's abort may be why that one has gone */
        return fail(comm, FAILURE_ABORTED, "it was aborted");
    return present ? FAILURE_NONE : fail_for_want_of(comm, rank);
}
