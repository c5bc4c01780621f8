/* Finding a call's program by its key. That holds all that Python looks at when it makes a program:
 * the arguments, each operand's layout, and how the operands overlap. It holds no address. So a call
 * that finds a program needs no further check. */
#include "core.h"

struct words {
    intptr_t *at, few[48];
    Py_ssize_t count, capacity;
};

/* Numbers go into a string of words. Other things stay objects, which Python compares. */
struct key {
    struct words words, objects;
    uint64_t hash;
    bool failed;
};

static void start(struct words *list)
{
    list->at = list->few, list->count = 0, list->capacity = sizeof list->few / sizeof *list->few;
}

static void release(struct words *list)
{
    if (list->at != list->few)
        free(list->at);
}

static bool grow(struct words *list)
{
    intptr_t *grown = malloc(2 * (size_t)list->capacity * sizeof *grown);
    if (!grown)
        return false;
    memcpy(grown, list->at, (size_t)list->count * sizeof *grown);
    release(list);
    list->at = grown, list->capacity *= 2;
    return true;
}

static inline bool append(struct words *list, intptr_t word)
{
    bool has_room = list->count < list->capacity || grow(list);
    if (has_room)
        list->at[list->count++] = word;
    return has_room;
}

static inline void put(struct key *key, intptr_t word)
{
    key->failed |= !append(&key->words, word);
    key->hash = key->hash * 1000003 + (uint64_t)word;
}

static void put_object(struct key *key, void *object)
{
    if (append(&key->objects, (intptr_t)object))
        Py_INCREF((PyObject *)object);
    else
        key->failed = true;
}

/* The type counts too, because True and 1.0 equal 1, and are no ranks. */
static void put_argument(struct key *key, PyObject *value, int depth)
{
    int too_large = 0;
    long long number = PyLong_CheckExact(value) || PyBool_Check(value) ? PyLong_AsLongLongAndOverflow(value, &too_large) : 0;
    const NumpyArray *array = Py_TYPE(value) == NumpyType ? (NumpyArray *)value : NULL;
    put(key, (intptr_t)Py_TYPE(value) + too_large);
    if (value == Py_None || ((PyLong_CheckExact(value) || PyBool_Check(value)) && !too_large)) {
        put(key, number);
    } else if ((PyTuple_CheckExact(value) || PyList_CheckExact(value)) && !depth) {
        bool is_list = PyList_CheckExact(value);
        put(key, Py_SIZE(value));
        for (Py_ssize_t i = 0; i < Py_SIZE(value); i++)
            put_argument(key, is_list ? PyList_GetItem(value, i) : item_of(value, i), depth + 1);
    } else if (array && array->ndim == 1 && array->dtype->kind == 'i' && array->dtype->itemsize == 8 &&
               array->dtype->byte_order == '=' && array->flags & NUMPY_ALIGNED) { /* counts */
        put(key, array->shape[0]);
        for (Py_ssize_t i = 0; i < array->shape[0]; i++)
            put(key, *(int64_t *)(array->data + i * array->strides[0]));
    } else {
        put(key, -1);
        put_object(key, value);
    }
}

/* The padding of a record may be other fields of a wider one, and must then not be written. It is
 * only padding if the array's memory was allocated for records of its own dtype, in these places. */
static bool owns_padding(const NumpyArray *array)
{
    const NumpyArray *owner = array->base ? (NumpyArray *)array->base : array;
    Py_ssize_t record = array->dtype->itemsize;
    if (Py_TYPE((PyObject *)owner) != NumpyType || !(owner->flags & NUMPY_OWNS_DATA) ||
        !equal((PyObject *)owner->dtype, (PyObject *)array->dtype))
        return false;
    bool in_step = record > 0 && (array->data - owner->data) % record == 0;
    for (int axis = 0; in_step && axis < array->ndim; axis++)
        in_step = array->strides[axis] % record == 0;
    return owner == array || in_step;
}

static void put_lengths(struct key *key, PyObject *tuple)
{
    Py_ssize_t count = is_set(tuple) ? LENGTH(tuple) : -1;
    put(key, count);
    for (Py_ssize_t i = 0; i < count; i++)
        put(key, PyLong_AsSsize_t(item_of(tuple, i)));
}

enum { ABSENT = -1, SAME_AS_X = -2 };

static void put_layout(struct key *key, PyObject *operand)
{
    NumpyDtype *dtype;
    if (Py_TYPE(operand) == BufferType) {
        const Buffer *buffer = (Buffer *)operand;
        dtype = (NumpyDtype *)buffer->dtype;
        put(key, (intptr_t)buffer->runtime + buffer->readonly);
        put_lengths(key, buffer->shape);
        put_lengths(key, buffer->strides);
    } else if (Py_TYPE(operand) == NumpyType) {
        const NumpyArray *array = (NumpyArray *)operand;
        int flags = array->flags & (NUMPY_CONTIGUOUS | NUMPY_ALIGNED | NUMPY_WRITABLE);
        dtype = array->dtype;
        put(key, flags | 2 * (dtype->kind == 'V' && owns_padding(array)));
        put(key, array->ndim);
        for (int axis = 0; axis < array->ndim; axis++) {
            put(key, array->shape[axis]);
            if (!(flags & NUMPY_CONTIGUOUS))
                put(key, array->strides[axis]);
        }
    } else {
        key->failed |= operand != Py_None;
        return put(key, ABSENT);
    }
    put(key, 256 * (int64_t)dtype->number + dtype->byte_order);
    if (dtype->number < 0 || dtype->number >= NUMPY_PLAIN_NUMBERS)
        put_object(key, dtype);
}

struct range {
    const char *start, *stop;
    Py_ssize_t index;
};

static int by_start(const void *first, const void *second)
{
    const struct range *a = first, *b = second;
    return a->start != b->start ? (a->start > b->start ? 1 : -1) : a->index > b->index ? 1 : -1;
}

/* For each operand that begins inside an earlier one: the first of their cluster, and how far. */
static void put_overlaps(struct key *key, struct range *ranges, size_t count)
{
    if (count < 2 || (count == 2 && (ranges[0].stop <= ranges[1].start || ranges[1].stop <= ranges[0].start)))
        return;
    qsort(ranges, count, sizeof *ranges, by_start);
    for (struct range *first = ranges, *next; first < ranges + count; first = next)
        for (next = first + 1; next < ranges + count && next->start < first->stop; next++) {
            put(key, next->index);
            put(key, first->index);
            put(key, next->start - first->start);
            first->stop = next->stop > first->stop ? next->stop : first->stop;
        }
}

static void put_operands(struct key *key, PyObject *operands)
{
    Py_ssize_t total = LENGTH(operands);
    struct range few[8], *ranges = total <= 8 ? few : malloc((size_t)total * sizeof *ranges);
    size_t count = 0;
    key->failed |= !ranges;
    put(key, total);
    for (Py_ssize_t i = 0; ranges && i < total; i++) {
        PyObject *operand = item_of(operands, i);
        if (i >= total / 2 && operand != Py_None && operand == item_of(operands, i - total / 2)) {
            put(key, SAME_AS_X);
            continue;
        }
        put_layout(key, operand = unwrapped(operand));
        struct side side = side_of(key->failed ? Py_None : operand);
        if (side.start < side.stop)
            ranges[count++] = (struct range){side.start, side.stop, i};
    }
    put_overlaps(key, ranges, count);
    if (ranges != few)
        free(ranges);
}

#define OBJECT_OF(key, index) ((PyObject *)(key)->objects.at[index])

static bool matches(const Program *program, const struct key *key)
{
    size_t nbytes = (size_t)key->words.count * sizeof *key->words.at;
    bool same = Py_SIZE(program->words) == (Py_ssize_t)nbytes && Py_SIZE(program->objects) == key->objects.count &&
                !memcmp(bytes_of(program->words), key->words.at, nbytes);
    for (Py_ssize_t i = 0; same && i < key->objects.count; i++)
        same = equal(item_of(program->objects, i), OBJECT_OF(key, i));
    return same;
}

static Program *new_program(const struct key *key, PyObject *hash)
{
    Program *program = NEW_OBJECT(ProgramType, Program, results);
    PyObject *words = PyBytes_FromStringAndSize((char *)key->words.at, key->words.count * (Py_ssize_t)sizeof *key->words.at);
    PyObject *objects = PyTuple_New(key->objects.count);
    for (Py_ssize_t i = 0; objects && i < key->objects.count; i++)
        PyTuple_SetItem(objects, i, Py_NewRef(OBJECT_OF(key, i)));
    if (program && words && objects) {
        assign(&program->hash, hash);
        assign(&program->words, words);
        assign(&program->objects, objects);
    } else {
        Py_CLEAR(program);
    }
    Py_XDECREF(words);
    Py_XDECREF(objects);
    return program;
}

static Program *look_up(PyObject *programs, struct key *key, bool or_new)
{
    for (Py_ssize_t i = 0; i < key->objects.count; i++) {
        Py_hash_t its = PyObject_Hash(OBJECT_OF(key, i));
        if (its == -1 && !PyErr_ExceptionMatches(PyExc_TypeError))
            return NULL;
        if (its == -1) /* a 0-d array is a good rank, and has no hash */
            return PyErr_Clear(), or_new ? new_program(key, Py_None) : NULL;
        key->hash = mix(key->hash, (uint64_t)its);
    }
    PyObject *hash = PyLong_FromUnsignedLongLong(key->hash >> 4);
    Program *program = hash ? (Program *)Py_XNewRef(PyDict_GetItemWithError(programs, hash)) : NULL;
    if (program && !matches(program, key))
        Py_CLEAR(program);
    if (PyErr_Occurred())
        Py_CLEAR(program);
    else if (!program && or_new)
        program = new_program(key, hash);
    Py_XDECREF(hash);
    return program;
}

/* The communicator's cached program, or else NULL or a new one without parts. `operands` has each
 * leaf's x, and then each leaf's out. */
Program *find_program(CommState *comm, const Scope *scope, PyObject *collective, PyObject *structure,
                      PyObject *arguments, PyObject *operands, bool or_new)
{
    struct key key;
    start(&key.words), start(&key.objects), key.hash = 0, key.failed = false;
    put(&key, (intptr_t)collective); /* its program keeps it alive, and so its address unique */
    put(&key, (intptr_t)scope->deterministic);
    if (structure != Py_None)
        put_object(&key, structure);
    for (Py_ssize_t i = 0; i < LENGTH(arguments); i++)
        put_argument(&key, item_of(arguments, i), 0);
    put_operands(&key, operands);
    PyObject *programs = Py_NewRef(comm->programs);
    Program *program = key.failed ? (Program *)PyErr_NoMemory() : PyErr_Occurred() ? NULL : look_up(programs, &key, or_new);
    Py_DECREF(programs);
    for (Py_ssize_t i = 0; i < key.objects.count; i++)
        Py_DECREF(OBJECT_OF(&key, i));
    release(&key.words), release(&key.objects);
    return program;
}

static PyObject *py_find_program(FAST_ARGUMENTS)
{
    return expect(n, 6) ? (PyObject *)find_program((CommState *)args[0], (Scope *)args[1], args[2], args[3], args[4], args[5], true) : NULL;
}

static PyObject *py_owns_padding(PyObject *module, PyObject *x)
{
    (void)module;
    bool owns = PyObject_TypeCheck(x, NumpyType) && owns_padding((NumpyArray *)x);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(owns);
}

PyMethodDef key_functions[] = {
    {"find_program", FAST(py_find_program), NULL},
    {"owns_padding", py_owns_padding, METH_O, NULL},
    {0},
};
