/* Two caches that every call consults: for its plan, and for the line that it was made on. */
#include "core.h"

/* ---- Plans ---- */

enum { MOST_REMEMBERED = 1024 };
enum { VALUE, MAKER, SHAPE, DTYPE, ARGUMENTS }; /* the items of an entry */

static uint64_t hash_of_array(PyObject *like, PyObject **dtype)
{
    if (Py_TYPE(like) == BufferType) {
        *dtype = ((Buffer *)like)->dtype;
        return (uint64_t)PyObject_Hash(((Buffer *)like)->shape);
    }
    const NumpyArray *array = (NumpyArray *)like;
    uint64_t hash = 0;
    for (int axis = 0; axis < array->ndim; axis++)
        hash = mix(hash + 1, (uint64_t)array->shape[axis]);
    *dtype = array->dtype;
    return hash;
}

/* The types count too, because True and 1.0 equal 1, and are no ranks. */
static bool is_entry_for(PyObject *entry, PyObject *maker, PyObject *like, PyObject *dtype,
                         PyObject *const *arguments, Py_ssize_t count)
{
    if (PyTuple_GetItem(entry, MAKER) != maker || PyTuple_Size(entry) != ARGUMENTS + count)
        return false;
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *known = PyTuple_GetItem(entry, ARGUMENTS + i);
        if (Py_TYPE(known) != Py_TYPE(arguments[i]) || !equal(known, arguments[i]))
            return false;
    }
    PyObject *shape = PyTuple_GetItem(entry, SHAPE);
    return equal(PyTuple_GetItem(entry, DTYPE), dtype) &&
           (Py_TYPE(like) == BufferType ? equal(((Buffer *)like)->shape, shape)
                                        : has_shape((NumpyArray *)like, shape));
}

static PyObject *shape_of(PyObject *like)
{
    return Py_TYPE(like) == BufferType ? Py_NewRef(((Buffer *)like)->shape) : PyObject_GetAttrString(like, "shape");
}

static PyObject *new_entry(PyObject *const *args, Py_ssize_t n, PyObject *dtype)
{
    PyObject *entry = PyTuple_New(ARGUMENTS + n - 3), *arguments = PyTuple_New(n - 1);
    PyObject *shape = entry && arguments ? shape_of(args[2]) : NULL, *value = NULL;
    if (shape) {
        PyTuple_SetItem(entry, MAKER, Py_NewRef(args[0]));
        PyTuple_SetItem(entry, SHAPE, shape);
        PyTuple_SetItem(entry, DTYPE, Py_NewRef(dtype));
        for (Py_ssize_t i = 1; i < n; i++)
            PyTuple_SetItem(arguments, i - 1, Py_NewRef(args[i]));
        for (Py_ssize_t i = 3; i < n; i++)
            PyTuple_SetItem(entry, ARGUMENTS + i - 3, Py_NewRef(args[i]));
        value = PyObject_CallObject(args[0], arguments);
    }
    if (!value || PyTuple_SetItem(entry, VALUE, value))
        Py_CLEAR(entry);
    Py_XDECREF(arguments);
    return entry;
}

/* recall(maker, member, like, *arguments): maker(member, like, *arguments), or what that gave
 * before for equal arguments and an array of the same shape and dtype. */
PyObject *recall(FAST_ARGUMENTS)
{
    if (n < 3 || (Py_TYPE(args[2]) != BufferType && Py_TYPE(args[2]) != NumpyType))
        return PyErr_Format(PyExc_TypeError, "expected a function, a member and an array");
    PyObject *dtype;
    uint64_t hash = mix(hash_of_array(args[2], &dtype), (uintptr_t)args[0]);
    hash = mix(hash, (uint64_t)PyObject_Hash(dtype));
    bool hashable = true; /* a 0-d array is a good rank, and has no hash */
    for (Py_ssize_t i = 3; i < n && hashable; i++) {
        Py_hash_t its = PyObject_Hash(args[i]);
        hash = mix(hash, (uint64_t)its);
        hashable = its != -1;
    }
    if (!hashable && PyErr_ExceptionMatches(PyExc_TypeError))
        PyErr_Clear();
    PyObject *known = Py_NewRef(((Member *)args[1])->recalled), *value = NULL;
    PyObject *key = PyErr_Occurred() ? NULL : PyLong_FromUnsignedLongLong(hash >> 4);
    PyObject *entry = key && hashable ? Py_XNewRef(PyDict_GetItemWithError(known, key)) : NULL;
    if (entry && !is_entry_for(entry, args[0], args[2], dtype, args + 3, n - 3))
        Py_CLEAR(entry);
    if (!entry && !PyErr_Occurred() && (entry = new_entry(args, n, dtype)) && hashable) {
        if (PyDict_Size(known) >= MOST_REMEMBERED)
            PyDict_Clear(known);
        if (PyDict_SetItem(known, key, entry))
            Py_CLEAR(entry);
    }
    if (entry)
        value = Py_NewRef(PyTuple_GetItem(entry, VALUE));
    Py_XDECREF(entry);
    Py_XDECREF(key);
    Py_DECREF(known);
    return value;
}

PyMethodDef recall_functions[] = {{"recall", FAST(recall), NULL}, {0}};

/* ---- Call sites ---- */

static PyObject *getframe, *F_BACK;
static PyObject *F_LASTI; /* the descriptor of that attribute, which saves looking it up */
static descrgetfunc get_lasti;

/* What `site_of` said of an instruction of some code: a site, or None for pynccl's own. */
static struct {
    PyObject *code, *site;
    long instruction;
} sites[1024];

bool prepare_sites(void)
{
    assign(&getframe, PySys_GetObject("_getframe"));
    PyObject *types = PyImport_ImportModule("types");
    PyObject *type = types ? PyObject_GetAttrString(types, "FrameType") : NULL;
    F_LASTI = type ? PyObject_GetAttrString(type, "f_lasti") : NULL;
    Py_XDECREF(type);
    Py_XDECREF(types);
    if (F_LASTI)
        get_lasti = (descrgetfunc)PyType_GetSlot(Py_TYPE(F_LASTI), Py_tp_descr_get);
    return F_LASTI && (F_BACK = PyUnicode_InternFromString("f_back"));
}

static PyObject *site_in(PyObject *site_of, PyObject *frame)
{
    PyObject *lasti = get_lasti(F_LASTI, frame, NULL);
    if (!lasti)
        return NULL;
    PyObject *code = (PyObject *)PyFrame_GetCode((PyFrameObject *)frame), *site;
    long instruction = PyLong_AsLong(lasti);
    __auto_type known = &sites[mix((uintptr_t)code, (uint64_t)instruction) % (sizeof sites / sizeof *sites)];
    if (known->code == code && known->instruction == instruction) {
        site = Py_NewRef(known->site);
    } else if ((site = PyObject_CallFunctionObjArgs(site_of, frame, NULL))) {
        PyObject *old_code = known->code, *old_site = known->site;
        *known = (__typeof__(*known)){Py_NewRef(code), Py_NewRef(site), instruction};
        Py_XDECREF(old_code);
        Py_XDECREF(old_site);
    }
    Py_DECREF(code);
    Py_DECREF(lasti);
    return site;
}

/* The user's line, or None. Python makes an object of each frame that is visited, so it pays to
 * skip `depth` of them. That is a Python integer, or NULL. */
PyObject *find_site(PyObject *site_of, PyObject *depth)
{
    PyObject *frame = PyObject_CallFunctionObjArgs(getframe, depth, NULL);
    if (!frame && !PyErr_ExceptionMatches(PyExc_ValueError))
        return NULL;
    if (!frame) /* C has called pynccl, as atexit does */
        PyErr_Clear();
    while (is_set(frame)) {
        PyObject *site = site_in(site_of, frame), *caller = site == Py_None ? PyObject_GetAttr(frame, F_BACK) : NULL;
        Py_DECREF(frame);
        if (site != Py_None)
            return site;
        Py_DECREF(site);
        if (!(frame = caller))
            return NULL;
    }
    Py_XDECREF(frame);
    Py_RETURN_NONE;
}
