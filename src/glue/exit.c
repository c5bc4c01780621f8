/* The last moments of the process, when Python has ended and MPI has not.
 *
 * Python calls what Py_AtExit was given after all else, the latest first. mpi4py is among the
 * earlier ones, and calls MPI_Finalize or MPI_Abort there. */
#include "glue.h"

#include <errno.h>
#include <pthread.h>
#include <time.h>
#include <unistd.h>

static void sleep_for(double seconds)
{
    struct timespec rest = {.tv_sec = (time_t)seconds};
    rest.tv_nsec = (long)((seconds - (double)rest.tv_sec) * 1e9);
    while (nanosleep(&rest, &rest) && errno == EINTR)
        ;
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

static double pause_seconds;

static void pause_now(void)
{
    fflush(NULL);
    sleep_for(pause_seconds);
}

/* pause_at_exit(seconds): sleep once Python has ended. */
static PyObject *pause_at_exit(PyObject *module, PyObject *args)
{
    (void)module;
    if (!PyArg_ParseTuple(args, "d", &pause_seconds))
        return NULL;
    Py_AtExit(pause_now);
    Py_RETURN_NONE;
}

static double limit_seconds;
static char limit_message[256];

static void *enforce_limit(void *unused)
{
    (void)unused;
    /* In short sleeps, so that a job that was suspended does not find its time used up. */
    for (double waited = 0; waited < limit_seconds; waited += 0.1)
        sleep_for(0.1);
    dprintf(STDERR_FILENO, "%s\n", limit_message);
    _exit(1);
}

static void start_limit(void)
{
    pthread_t thread;
    fflush(NULL);
    if (pthread_create(&thread, NULL, enforce_limit, NULL))
        exit_with_failure();
    pthread_detach(thread);
}

/* limit_exit(seconds, message): a process that outlives Python by so long prints the message and
 * ends with status 1. */
static PyObject *limit_exit(PyObject *module, PyObject *args)
{
    (void)module;
    const char *message;
    if (!PyArg_ParseTuple(args, "ds", &limit_seconds, &message))
        return NULL;
    snprintf(limit_message, sizeof limit_message, "%s", message);
    Py_AtExit(start_limit);
    Py_RETURN_NONE;
}

/* In Python 3.11, sys.exit makes no SystemExit object unless something catches it, so there is no
 * `code` for _ending.py to see. The function is changed in its module's table, since
 * `sys.exit(main())` has looked it up before main runs. */
static PyObject *(*plain_exit)(PyObject *, PyObject *const *, Py_ssize_t);

static PyObject *exit_with_object(PyObject *sys, PyObject *const *args, Py_ssize_t n)
{
    PyObject *type, *value, *traceback;
    plain_exit(sys, args, n);
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    PyErr_Restore(type, value, traceback);
    return NULL;
}

static PyObject *instantiate_system_exit(PyObject *module, PyObject *unused)
{
    (void)module, (void)unused;
    if (Py_Version >= 0x030c0000 || plain_exit)
        Py_RETURN_NONE;
    PyObject *sys = PyImport_ImportModule("sys");
    PyModuleDef *definition = sys ? PyModule_GetDef(sys) : NULL;
    Py_XDECREF(sys);
    if (!definition)
        return NULL;
    for (PyMethodDef *each = definition->m_methods; each->ml_name; each++)
        if (!strcmp(each->ml_name, "exit") && each->ml_flags == METH_FASTCALL) {
            plain_exit = (__typeof__(plain_exit))(void (*)(void))each->ml_meth;
            each->ml_meth = (PyCFunction)(void (*)(void))exit_with_object;
        }
    Py_RETURN_NONE;
}

PyMethodDef exit_functions[] = {
    {"instantiate_system_exit", instantiate_system_exit, METH_NOARGS, NULL},
    {"fail_at_exit", fail_at_exit, METH_NOARGS, NULL},
    {"pause_at_exit", pause_at_exit, METH_VARARGS, NULL},
    {"limit_exit", limit_exit, METH_VARARGS, NULL},
    {0},
};
