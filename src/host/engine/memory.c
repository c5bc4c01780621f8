/* Memory that other ranks can map: ncclMemAlloc.
 *
 * Each allocation is a region of a memfd, which has no name and ends with its last user. A process
 * cuts all its regions from one file, so that any number of arrays take one descriptor. Freeing a
 * region punches a hole. The file never shrinks and no offset is used twice, so a rank that still
 * reads the region gets zeros: it cannot crash, nor see another array. */
#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "shared.h"

#define HUGE_PAGE ((size_t)2 << 20)
#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ 22
#endif
#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* Linux 6.1 */
#endif

struct file {
    int fd;
    uint64_t inode;
    size_t end, regions;
};

struct allocation {
    struct region region;
    struct file *file; /* NULL in a forked child */
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *allocations;    /* a search tree, by address */
static struct file *current; /* the one that was opened since the last fork */

/* Regions that overlap are equal, so one of a single byte finds the region around that byte. */
int compare_addresses(const void *first, const void *second)
{
    const struct region *a = first, *b = second;
    return (a->address >= b->address + b->bytes) - (b->address >= a->address + a->bytes);
}

static struct allocation *allocation_at(const void *address)
{
    struct region key = {.address = (uintptr_t)address, .bytes = 1};
    struct allocation **found = tfind(&key, &allocations, compare_addresses);
    return found ? *found : NULL;
}

static struct file *open_file(void)
{
    struct file *file = calloc(1, sizeof *file);
    struct stat status;
    if (file && (file->fd = memfd_create("registrable", MFD_CLOEXEC)) >= 0) {
        if (!fchmod(file->fd, 0600) && !fstat(file->fd, &status)) {
            file->inode = status.st_ino;
            return file;
        }
        close(file->fd);
    }
    free(file);
    return NULL;
}

static void leave_file(struct file *file)
{
    if (!file || --file->regions)
        return;
    if (file == current)
        current = NULL;
    close(file->fd);
    free(file);
}

static size_t alignment_for(size_t bytes) { return bytes < HUGE_PAGE ? (size_t)getpagesize() : HUGE_PAGE; }

/* A huge page needs both its offset and its address aligned, so this reserves extra and trims it. */
void *map_region(int fd, size_t offset, size_t bytes, int protection)
{
    size_t extra = alignment_for(bytes);
    char *room = mmap(NULL, bytes + extra, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (room == MAP_FAILED)
        return NULL;
    size_t skipped = -(uintptr_t)room % extra;
    char *memory = room + skipped;
    if (mmap(memory, bytes, protection, MAP_SHARED | MAP_FIXED, fd, (off_t)offset) == MAP_FAILED) {
        munmap(room, bytes + extra);
        return NULL;
    }
    munmap(room, skipped);
    munmap(memory + bytes, extra - skipped);
    return memory;
}

/* NumPy's long arrays get huge pages, and shared memory only on request. The kernel may refuse. */
void use_huge_pages(const struct region *region)
{
    for (size_t done = 0; done + HUGE_PAGE <= region->bytes; done += HUGE_PAGE) {
        void *start = (void *)(region->address + done);
        madvise(start, 1, MADV_POPULATE_READ); /* it skips a stretch with no page at all */
        madvise(start, HUGE_PAGE, MADV_COLLAPSE);
    }
}

static void *allocate_region(size_t bytes)
{
    struct file *file = current = current ? current : open_file();
    if (!file)
        return NULL;
    file->regions++;
    struct allocation *made = malloc(sizeof *made);
    size_t offset = file->end + -file->end % alignment_for(bytes);
    void *memory;
    if (made && !ftruncate(file->fd, (off_t)(offset + bytes)) &&
        (memory = map_region(file->fd, offset, bytes, PROT_READ | PROT_WRITE))) {
        *made = (struct allocation){{(uintptr_t)memory, bytes, offset, file->inode, file->fd}, file};
        file->end = offset + bytes;
        if (tsearch(made, &allocations, compare_addresses))
            return memory;
        munmap(memory, bytes);
    }
    free(made);
    leave_file(file);
    return NULL;
}

/* Ordinary memory is asked for first, because the kernel would grant a file of any size. It also
 * serves if it is too short to gain from a window, or if no file can be had. */
void *engine_allocate(size_t bytes)
{
    size_t page = (size_t)getpagesize();
    void *ordinary;
    if (posix_memalign(&ordinary, page, bytes))
        return NULL;
    if (bytes < DIRECT_FROM_BYTES)
        return ordinary;
    pthread_mutex_lock(&lock);
    void *shared = allocate_region((bytes + page - 1) / page * page);
    pthread_mutex_unlock(&lock);
    if (!shared)
        return ordinary;
    free(ordinary);
    return shared;
}

void engine_free(void *memory)
{
    pthread_mutex_lock(&lock);
    struct allocation *found = allocation_at(memory);
    if (found) {
        tdelete(found, &allocations, compare_addresses);
        /* A child may be reading an older file, whose pages therefore go when the file does. */
        if (current && found->file == current)
            madvise(memory, found->region.bytes, MADV_REMOVE);
        munmap(memory, found->region.bytes);
        leave_file(found->file);
    }
    pthread_mutex_unlock(&lock);
    free(found ? (void *)found : memory);
}

bool find_region(const void *address, struct region *region)
{
    pthread_mutex_lock(&lock);
    struct allocation *found = allocation_at(address);
    bool shared = found && found->file;
    if (shared)
        *region = found->region;
    pthread_mutex_unlock(&lock);
    return shared;
}

/* ---- A forked child keeps its parent's arrays, but what it writes to them is its own ---- */

static void make_private(const void *node, VISIT visit, int depth)
{
    (void)depth;
    struct allocation *each = *(struct allocation *const *)node;
    if ((visit != leaf && visit != postorder) || !each->file)
        return;
    void *memory = (void *)each->region.address;
    if (mmap(memory, each->region.bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE,
             each->file->fd, (off_t)each->region.offset) == MAP_FAILED)
        mprotect(memory, each->region.bytes, PROT_READ);
    leave_file(each->file);
    each->file = NULL;
}

static void before_fork(void)
{
    pthread_mutex_lock(&lock);
    current = NULL;
}

static void in_parent(void) { pthread_mutex_unlock(&lock); }

static void in_child(void)
{
    twalk(allocations, make_private);
    pthread_mutex_unlock(&lock);
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(before_fork, in_parent, in_child);
}
