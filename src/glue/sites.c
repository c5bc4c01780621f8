/* Call sites: the line of the user's program on which a call was made. */
#include "core.h"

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

static PyObject *site_in(PyObject *frame)
{
    PyObject *lasti = get_lasti(F_LASTI, frame, NULL);
    if (!lasti)
        return NULL;
    PyObject *code = (PyObject *)PyFrame_GetCode((PyFrameObject *)frame), *site;
    long instruction = PyLong_AsLong(lasti);
    __auto_type known = &sites[mix((uintptr_t)code, (uint64_t)instruction) % (sizeof sites / sizeof *sites)];
    if (known->code == code && known->instruction == instruction) {
        site = Py_NewRef(known->site);
    } else if ((site = HOOK(site_of, frame))) {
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
 * skip those that are known to be pynccl's. */
PyObject *find_site(long own_frames)
{
    PyObject *depth = PyLong_FromLong(own_frames), *frame = PyObject_CallFunctionObjArgs(getframe, depth, NULL);
    Py_DECREF(depth);
    if (!frame && !PyErr_ExceptionMatches(PyExc_ValueError))
        return NULL;
    if (!frame) /* C has called pynccl, as atexit does */
        PyErr_Clear();
    while (is_set(frame)) {
        PyObject *site = site_in(frame), *caller = site == Py_None ? PyObject_GetAttr(frame, F_BACK) : NULL;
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
