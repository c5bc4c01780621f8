/* One send or recv on MPI.
 *
 * Its first message has the signature, and also the data if that is short. The receiver asks for
 * long data only after it has checked the signature, so another call's bytes never reach `out`. */
#include "mpi.h"

static bool is_short(const struct operation *operation) { return operation->nbytes <= SHORT_TRANSFER; }

static void send_first_message(struct operation *operation, struct transfer_message *message, size_t enclosed)
{
    *message = (struct transfer_message){.signature = operation->signature, .nbytes = operation->nbytes};
    if (operation->call)
        memcpy(&message->texts[0], operation->call, sizeof(struct text));
    if (operation->site)
        memcpy(&message->texts[1], operation->site, sizeof(struct text));
    if (enclosed)
        memcpy(message->data, operation->in, enclosed);
    started(operation, (operation->synchronous ? mpi.Issend : mpi.Isend)(
                           message, (int)(sizeof *message + enclosed), mpi.types[FOLD_U8], operation->peer,
                           operation->tag, operation->comm->handle, NEXT_REQUEST(operation)));
}

static void begin(struct operation *operation)
{
    struct transfer_message *message = operation->message;
    operation->state = AGREEING;
    if (operation->kind == RECV) {
        started(operation, mpi.Irecv(message, (int)message_bytes(operation), mpi.types[FOLD_U8], operation->peer,
                                     operation->tag, operation->comm->handle, NEXT_REQUEST(operation)));
        return;
    }
    operation->started = is_short(operation) ? operation->nbytes : 0;
    send_first_message(operation, message, operation->started);
    operation->state = MOVING;
}

static void check_first_message(struct operation *operation)
{
    if (operation->message->signature != operation->signature) {
        operation->state = MISMATCHED;
        return;
    }
    operation->started = is_short(operation) ? operation->nbytes : 0;
    if (operation->started)
        memcpy(operation->out, operation->message->data, operation->nbytes);
    operation->state = MOVING;
}

/* MPI matches messages in the order in which they were posted. So the data of one transfer follows
 * all that of the previous one, on both sides. */
static void move_piece(struct operation *operation)
{
    const struct operation *previous = operation->previous;
    if (previous && previous->started < previous->nbytes)
        return;
    size_t at = operation->started, nbytes = least(operation->nbytes - at, mpi.transfer_piece);
    MPI_Handle comm = operation->comm->handle, type = mpi.types[FOLD_U8], *request = NEXT_REQUEST(operation);
    int peer = operation->peer, tag = operation->tag + 1;
    operation->started += nbytes;
    started(operation, operation->kind == SEND
                           ? mpi.Isend(operation->in + at, (int)nbytes, type, peer, tag, comm, request)
                           : mpi.Irecv(operation->out + at, (int)nbytes, type, peer, tag, comm, request));
}

/* A recv has room for the longest, since the sender may be in another call. */
size_t message_bytes(const struct operation *operation)
{
    size_t data = operation->kind == RECV ? SHORT_TRANSFER : is_short(operation) ? operation->nbytes : 0;
    return sizeof(struct transfer_message) + data;
}

void advance_transfer(struct operation *operation)
{
    if (operation->state == WAITING) {
        begin(operation);
        if (operation->kind == SEND && !operation->error && !is_short(operation))
            move_piece(operation); /* close behind the first message */
        return; /* the round starts them all before it tests any */
    }
    if (operation->state == AGREEING && requests_are_done(operation))
        check_first_message(operation);
    if (operation->state == MOVING && requests_are_done(operation)) {
        if (operation->started < operation->nbytes)
            move_piece(operation);
        else
            operation->state = FINISHED;
    }
}
