/* Size messages: how ranks tell each other the sizes of an uneven call (_comm/sizes.py).
 *
 * They lie in a box, which is a two-dimensional NumPy array of int64 with a row for each. A message is
 * a header, then the sender's counts, and then room for a little data. In an all-to-all there is
 * a size message and a count for each receiver; otherwise there is one of each. */
#include "glue.h"

struct header {
    int64_t digest;   /* of the call, which must be the same on all ranks */
    int64_t room;     /* the rows of the sender's `out`, or -1 */
    int64_t enclosed; /* all the sender's data is in its size messages */
    int64_t rows;     /* a digest of their dtype and shape, or 0 if the sender has none */
    int64_t counts[];
};

static struct header *message(PyObject *box, Py_ssize_t index)
{
    return (struct header *)(((NumpyArray *)box)->data + index * ((NumpyArray *)box)->strides[0]);
}

static Py_ssize_t messages_in(PyObject *box) { return ((NumpyArray *)box)->shape[0]; }

static int64_t capacity(PyObject *box, Py_ssize_t counts)
{
    return (((NumpyArray *)box)->shape[1] - counts) * 8 - (int64_t)sizeof(struct header);
}

/* write_sizes(box, digest, room, counts, row_bytes, data, rows). `data` is contiguous, or None. */
static PyObject *fill(FAST_ARGUMENTS)
{
    if (!expect(n, 7))
        return NULL;
    PyObject *box = args[0];
    Py_ssize_t count = messages_in(box);
    int64_t row_bytes = PyLong_AsLongLong(args[4]), total = 0;
    struct header *first = message(box, 0);
    first->digest = PyLong_AsLongLong(args[1]);
    first->room = PyLong_AsLongLong(args[2]);
    first->rows = PyLong_AsLongLong(args[6]);
    first->enclosed = args[5] != Py_None;
    for (Py_ssize_t i = 0; i < count; i++) {
        first->counts[i] = PyLong_AsLongLong(PyList_GetItem(args[3], i));
        first->enclosed &= first->counts[i] * row_bytes <= capacity(box, count);
        total += first->counts[i] * row_bytes;
    }
    Py_buffer data = {0};
    if (PyErr_Occurred() || (first->enclosed && PyObject_GetBuffer(args[5], &data, PyBUF_SIMPLE)))
        return NULL;
    first->enclosed &= data.len == total;
    for (Py_ssize_t i = 0, offset = 0; i < count; i++) {
        size_t bytes = first->enclosed ? (size_t)(first->counts[i] * row_bytes) : 0;
        if (i)
            memcpy(message(box, i), first, sizeof *first + (size_t)count * 8);
        if (bytes)
            memcpy(message(box, i)->counts + count, (char *)data.buf + offset, bytes);
        offset += (Py_ssize_t)bytes;
    }
    PyBuffer_Release(&data);
    Py_RETURN_NONE;
}

/* read_sizes(box, digest, column): (each sender's count in that column, whether all data is
 * enclosed, whether any sender has an `out`, whether their rows are alike), or None if a sender is
 * in another call. */
static PyObject *read_headers(FAST_ARGUMENTS)
{
    PyObject *counts = expect(n, 3) ? PyList_New(messages_in(args[0])) : NULL;
    if (!counts)
        return NULL;
    int64_t digest = PyLong_AsLongLong(args[1]);
    Py_ssize_t column = PyLong_AsSsize_t(args[2]);
    bool same_call = true, enclosed = true, rooms = false, alike = true;
    for (Py_ssize_t i = 0; i < messages_in(args[0]); i++) {
        const struct header *header = message(args[0], i);
        PyList_SetItem(counts, i, PyLong_FromLongLong(header->counts[column]));
        same_call &= header->digest == digest;
        enclosed &= header->enclosed != 0;
        rooms |= header->room >= 0;
        alike &= header->rows == message(args[0], 0)->rows;
    }
    PyObject *found = PyErr_Occurred() ? NULL
                      : !same_call     ? Py_NewRef(Py_None)
                                       : PyTuple_Pack(4, counts, enclosed ? Py_True : Py_False,
                                                      rooms ? Py_True : Py_False, alike ? Py_True : Py_False);
    Py_DECREF(counts);
    return found;
}

/* join_enclosed(box, columns, column, row_bytes, out): joins the enclosed data in `out`. */
static PyObject *empty(FAST_ARGUMENTS)
{
    Py_buffer out;
    if (!expect(n, 5) || PyObject_GetBuffer(args[4], &out, PyBUF_WRITABLE))
        return NULL;
    Py_ssize_t columns = PyLong_AsSsize_t(args[1]), column = PyLong_AsSsize_t(args[2]), offset = 0;
    int64_t row_bytes = PyLong_AsLongLong(args[3]);
    for (Py_ssize_t i = 0; i < messages_in(args[0]); i++) {
        const struct header *header = message(args[0], i);
        int64_t bytes = header->counts[column] * row_bytes;
        if (bytes < 0 || bytes > capacity(args[0], columns) || offset + bytes > out.len) {
            PyErr_SetString(PyExc_ValueError, "a size message claims more than it can hold");
            break;
        }
        if (bytes)
            memcpy((char *)out.buf + offset, header->counts + columns, (size_t)bytes);
        offset += bytes;
    }
    PyBuffer_Release(&out);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

PyMethodDef size_functions[] = {
    {"write_sizes", FAST(fill), NULL},
    {"read_sizes", FAST(read_headers), NULL},
    {"join_enclosed", FAST(empty), NULL},
    {0},
};
