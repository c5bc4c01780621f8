/* The module itself: buffer addresses, Ctrl-C inside the host engine, and the exit status. */
#include "glue.h"

#include <unistd.h>

static PyObject *address(PyObject *module, PyObject *object)
{
    (void)module;
    Py_buffer view;
    if (PyObject_GetBuffer(object, &view, PyBUF_STRIDES))
        return NULL;
    PyObject *result = PyLong_FromVoidPtr(view.buf);
    PyBuffer_Release(&view);
    return result;
}

/* Python runs signal handlers only when asked to. The host engine asks through this function
 * while it waits, and the thread's watcher, if it has one, gets a turn too. What either raises is
 * put aside until the engine has returned. */
static _Thread_local PyObject *raised_type, *raised_value, *raised_traceback, *watcher;

static int run_signal_handlers(void)
{
    if (raised_type || !Py_IsInitialized())
        return raised_type != NULL;
    PyGILState_STATE gil = PyGILState_Ensure();
    if (!PyErr_CheckSignals() && watcher)
        Py_XDECREF(PyObject_CallNoArgs(watcher));
    if (PyErr_Occurred())
        PyErr_Fetch(&raised_type, &raised_value, &raised_traceback);
    PyGILState_Release(gil);
    return raised_type != NULL;
}

static PyObject *swap_watcher(PyObject *module, PyObject *function)
{
    (void)module;
    PyObject *before = watcher ? watcher : Py_NewRef(Py_None);
    watcher = function == Py_None ? NULL : Py_NewRef(function);
    return before;
}

static PyObject *raise_interruption(PyObject *module, PyObject *unused)
{
    (void)module, (void)unused;
    if (!raised_type)
        Py_RETURN_NONE;
    PyErr_Restore(raised_type, raised_value, raised_traceback);
    raised_type = raised_value = raised_traceback = NULL;
    return NULL;
}

static void exit_with_failure(void)
{
    fflush(NULL);
    _exit(1);
}

/* An exception in an atexit handler leaves the exit status at 0. This changes it, and still lets
 * the other handlers run. */
static PyObject *fail_at_exit(PyObject *module, PyObject *unused)
{
    (void)module, (void)unused;
    Py_AtExit(exit_with_failure);
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"address", address, METH_O, "The address of a buffer's first element."},
    {"swap_watcher", swap_watcher, METH_O,
     "Set what this thread calls while it waits in the host engine, and return the previous one."},
    {"raise_interruption", raise_interruption, METH_NOARGS,
     "Raise what a signal handler raised while this thread was in the host engine, if anything."},
    {"fail_at_exit", fail_at_exit, METH_NOARGS, "Make the process end with status 1."},
    {"make_inline", make_inline, METH_VARARGS, "Make the function that repeats a blocking call."},
    {"make_prepared", make_prepared, METH_VARARGS, "Make a prepared call on host buffers."},
    {"convert_pointer", convert_pointer, METH_VARARGS, "Convert an argument for ctypes."},
    {"export_dlpack", export_dlpack, METH_VARARGS, "Make a DLPack capsule."},
    {"import_dlpack", import_dlpack, METH_O, "Consume a DLPack capsule."},
    {0},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "pynccl._glue", .m_size = -1, .m_methods = functions,
};

/* Gives up the reference to `value`, which is NULL if it could not be made. */
static bool add(PyObject *module, const char *name, PyObject *value)
{
    bool added = !PyModule_AddObjectRef(module, name, value);
    Py_XDECREF(value);
    return added;
}

PyMODINIT_FUNC PyInit__glue(void)
{
    if (!intern_inline_names() || !intern_block_names())
        return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (module && !(add(module, "Launch", PyType_FromSpec(&launch_spec)) &&
                    add(module, "Counters", PyType_FromSpec(&counters_spec)) &&
                    add(module, "Pooled", PyType_FromSpec(&pooled_spec)) &&
                    add(module, "SIGNAL_HOOK", PyLong_FromVoidPtr((void *)run_signal_handlers))))
        Py_CLEAR(module);
    return module;
}
