/* Finding the other ranks, and knowing whether they are still there.
 *
 * The segment is a memfd: it has no name, so nobody else can open it and nothing is left behind,
 * however the job ends. The first process to arrive makes it, and hands its descriptor to the
 * others through an abstract Unix socket named after the id, to the same user only.
 *
 * Each rank holds a POSIX lock on one byte of the file. The kernel drops it when the process
 * ends, and a forked child does not inherit it. Closing any descriptor of the file drops it too,
 * which is why a process keeps just one per segment. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "shared.h"

/* The thread that hands out the descriptor while ranks are joining. */
struct server {
    pthread_t thread;
    int listener, stop;
    struct segment *segment;
};

static pthread_mutex_t registry_lock = PTHREAD_MUTEX_INITIALIZER;
static struct segment *registry;

static void forget_parents_segments(void)
{
    registry = NULL;
    pthread_mutex_init(&registry_lock, NULL);
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, forget_parents_segments);
}

/* ---- Passing the descriptor ---- */

struct descriptor_message {
    char byte;
    struct iovec body;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
    struct msghdr message;
};

static void init_message(struct descriptor_message *e)
{
    memset(e, 0, sizeof *e);
    e->body = (struct iovec){&e->byte, 1};
    e->message = (struct msghdr){.msg_iov = &e->body, .msg_iovlen = 1,
                                 .msg_control = e->control, .msg_controllen = sizeof e->control};
}

static bool same_user(int connection)
{
    struct ucred peer;
    socklen_t length = sizeof peer;
    return !getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &length) &&
           peer.uid == geteuid();
}

static void *serve_descriptor(void *argument)
{
    struct server *server = argument;
    struct pollfd ready[2] = {{server->listener, POLLIN, 0}, {server->stop, POLLIN, 0}};
    while (poll(ready, 2, -1) < 0 || !ready[1].revents) {
        int client = accept4(server->listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
        if (client < 0) {
            if (errno == EMFILE || errno == ENFILE)
                STORE(server->segment->server_error, errno);
            usleep(1000); /* the client is still queued */
            continue;
        }
        struct descriptor_message e;
        init_message(&e);
        struct cmsghdr *part = CMSG_FIRSTHDR(&e.message);
        part->cmsg_len = CMSG_LEN(sizeof(int));
        part->cmsg_level = SOL_SOCKET;
        part->cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(part), &server->segment->fd, sizeof(int));
        if (same_user(client))
            sendmsg(client, &e.message, MSG_NOSIGNAL); /* a client that gets nothing asks again */
        close(client);
    }
    return NULL;
}

enum failure segment_check_server(struct comm *comm)
{
    char text[128];
    int error = LOAD(comm->segment->server_error);
    return error ? refuse_join(comm, "process %d could not pass on its shared memory: %s", getpid(),
                               strerror_r(error, text, sizeof text))
                 : FAILURE_NONE;
}

/* Returns the descriptor, or -1 if the server has gone or the wait has failed. */
static int receive_descriptor(struct comm *comm, int connection, struct stopwatch *stopwatch)
{
    struct pollfd ready = {connection, POLLIN, 0};
    while (poll(&ready, 1, 50) <= 0)
        if (check_patience(comm, stopwatch))
            return -1;
    struct descriptor_message e;
    init_message(&e);
    int fd = -1;
    char text[128];
    if (recvmsg(connection, &e.message, MSG_CMSG_CLOEXEC) != 1)
        return -1;
    if (CMSG_FIRSTHDR(&e.message))
        memcpy(&fd, CMSG_DATA(CMSG_FIRSTHDR(&e.message)), sizeof fd);
    else if (e.message.msg_flags & MSG_CTRUNC) /* the kernel found no free number for it */
        fail(comm, FAILURE_SYSTEM, "could not receive the shared memory: %s",
             strerror_r(EMFILE, text, sizeof text));
    return fd;
}

/* ---- Making or getting the segment ---- */

static enum failure system_failure(struct comm *comm, const char *what, size_t bytes)
{
    char text[128];
    return fail(comm, FAILURE_SYSTEM, "could not %s %zu bytes of shared memory: %s", what, bytes,
                strerror_r(errno, text, sizeof text));
}

static struct header *map(struct comm *comm, struct segment *segment)
{
    void *memory = mmap(NULL, segment->bytes, PROT_READ | PROT_WRITE, MAP_SHARED, segment->fd, 0);
    if (memory != MAP_FAILED)
        return memory;
    system_failure(comm, "map", segment->bytes);
    return NULL;
}

static struct header *create(struct comm *comm, struct segment *segment, size_t bytes)
{
    segment->bytes = bytes;
    segment->fd = memfd_create("pynccl", MFD_CLOEXEC);
    /* Reserving every page now turns a later SIGBUS into an error here. */
    int error = segment->fd < 0 ? errno : EINTR;
    while (error == EINTR)
        error = posix_fallocate(segment->fd, 0, (off_t)bytes);
    if (error) {
        errno = error;
        system_failure(comm, "reserve", bytes);
        return NULL;
    }
    fchmod(segment->fd, 0600);
    struct header *header = map(comm, segment);
    if (header) {
        header->id = comm->id;
        header->layout = LAYOUT;
        header->size = comm->size;
    }
    return header;
}

static bool start_server(struct segment *segment, int listener)
{
    struct server *server = malloc(sizeof *server);
    int stop = eventfd(0, EFD_CLOEXEC);
    if (server && stop >= 0 && !listen(listener, SOMAXCONN)) {
        *server = (struct server){.listener = listener, .stop = stop, .segment = segment};
        sigset_t all, before; /* signals are for the program's own threads */
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &before);
        errno = pthread_create(&server->thread, NULL, serve_descriptor, server);
        pthread_sigmask(SIG_SETMASK, &before, NULL);
        if (!errno) {
            pthread_mutex_lock(&registry_lock);
            segment->server = server;
            pthread_mutex_unlock(&registry_lock);
            return true;
        }
    }
    if (stop >= 0)
        close(stop);
    free(server);
    return false;
}

/* One attempt. Only one process can bind the name, and that one makes the segment. */
static struct header *bind_or_connect(struct comm *comm, struct segment *segment, size_t bytes,
                                      struct stopwatch *stopwatch)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    uint64_t name[2] = {1, 2};
    for (size_t i = 0; i < sizeof comm->id; i++)
        name[i % 2] = mix(name[i % 2], comm->id.internal[i]);
    int length = snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "pynccl-%016llx%016llx",
                          (unsigned long long)name[0], (unsigned long long)name[1]);
    socklen_t address_bytes = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + length);

    struct header *header = NULL;
    struct stat file;
    int endpoint = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (endpoint < 0) {
        system_failure(comm, "open a socket for", bytes);
        return NULL;
    }
    if (!bind(endpoint, (struct sockaddr *)&address, address_bytes)) {
        header = create(comm, segment, bytes);
        if (header && start_server(segment, endpoint))
            return header;
        if (header) {
            system_failure(comm, "share", bytes);
            munmap(header, bytes);
            header = NULL;
        }
    } else if (errno != EADDRINUSE) {
        system_failure(comm, "bind a socket for", bytes);
    } else if (!connect(endpoint, (struct sockaddr *)&address, address_bytes)) {
        if (!same_user(endpoint))
            fail(comm, FAILURE_SYSTEM, "the ranks must run as the same user");
        else if ((segment->fd = receive_descriptor(comm, endpoint, stopwatch)) >= 0 &&
                 !fstat(segment->fd, &file)) {
            segment->bytes = (size_t)file.st_size;
            header = map(comm, segment);
        }
    }
    close(endpoint);
    if (!header && segment->fd >= 0) {
        close(segment->fd);
        segment->fd = -1;
    }
    return header;
}

enum failure segment_attach(struct comm *comm, size_t bytes)
{
    pthread_mutex_lock(&registry_lock);
    struct segment *segment = registry;
    while (segment && memcmp(&segment->id, &comm->id, sizeof comm->id))
        segment = segment->next;
    if (!segment && (segment = calloc(1, sizeof *segment))) {
        *segment = (struct segment){.next = registry, .id = comm->id, .fd = -1};
        registry = segment;
    }
    if (segment)
        segment->users++;
    pthread_mutex_unlock(&registry_lock);
    if (!(comm->segment = segment))
        return fail(comm, FAILURE_SYSTEM, "out of memory");

    for (struct stopwatch stopwatch = {now(), 0};; usleep(200)) {
        /* One thread of this process at a time binds or connects. */
        pthread_mutex_lock(&registry_lock);
        struct header *header = segment->header;
        bool my_turn = !header && !segment->joining;
        segment->joining |= my_turn;
        pthread_mutex_unlock(&registry_lock);
        if (my_turn) {
            header = bind_or_connect(comm, segment, bytes, &stopwatch);
            pthread_mutex_lock(&registry_lock);
            segment->header = header;
            segment->local = header ? calloc((size_t)header->size, sizeof *segment->local) : NULL;
            segment->joining = false;
            pthread_mutex_unlock(&registry_lock);
        }
        if (header)
            return segment->local ? FAILURE_NONE : fail(comm, FAILURE_SYSTEM, "out of memory");
        if (engine_failure(comm) || check_patience(comm, &stopwatch))
            return engine_failure(comm);
    }
}

void segment_stop_server(struct segment *segment)
{
    pthread_mutex_lock(&registry_lock);
    struct server *server = segment->server;
    segment->server = NULL;
    pthread_mutex_unlock(&registry_lock);
    if (!server)
        return;
    eventfd_write(server->stop, 1);
    pthread_join(server->thread, NULL);
    close(server->stop);
    close(server->listener);
    free(server);
}

void segment_detach(struct segment *segment)
{
    pthread_mutex_lock(&registry_lock);
    bool last = !--segment->users;
    for (struct segment **link = &registry; last && *link; link = &(*link)->next)
        if (*link == segment) {
            *link = segment->next;
            break;
        }
    pthread_mutex_unlock(&registry_lock);
    if (!last)
        return;
    segment_stop_server(segment);
    if (segment->header) {
        munmap(segment->header, segment->bytes);
        close(segment->fd);
    }
    free(segment->local);
    free(segment);
}

/* ---- Signs of life ---- */

static struct flock byte_of(int rank)
{
    return (struct flock){.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = rank, .l_len = 1};
}

bool segment_claim(struct segment *segment, int rank)
{
    struct flock lock = byte_of(rank);
    return !fcntl(segment->fd, F_SETLK, &lock) && !atomic_exchange(&segment->local[rank], true);
}

void segment_release(struct segment *segment, int rank)
{
    struct flock lock = byte_of(rank);
    lock.l_type = F_UNLCK;
    fcntl(segment->fd, F_SETLK, &lock);
    STORE(segment->local[rank], false);
}

bool segment_holder_lives(struct segment *segment, int rank)
{
    struct flock lock = byte_of(rank); /* a process never sees its own locks */
    return LOAD(segment->local[rank]) || fcntl(segment->fd, F_GETLK, &lock) ||
           lock.l_type != F_UNLCK;
}
