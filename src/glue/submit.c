/* From calls to commit. Every call passes here, so the usual case is kept short: whatever else a
 * launch needs is done by the functions that _comm/group.py names with use_launcher. */
#include "core.h"

static PyObject *defer, *Chores, *conclude, *unfinished, *GROUP;

/* `results` and `joins` are those of launch() in _glue.pyi. */
static bool launch(PyObject *tasks, PyObject *results, bool will_wait, PyObject *joins)
{
    bool unusual = PyList_Size(unfinished) || joins != Py_None;
    for (Py_ssize_t i = 0, count = PyTuple_Size(tasks); i < count; i++)
        unusual |= TASK_OF(tasks, i)->chores;
    PyObject *chores = unusual ? PyObject_CallFunctionObjArgs(Chores, tasks, joins, NULL) : Py_NewRef(Py_None);
    /* Staging puts other tasks in their place. */
    tasks = !chores ? NULL : unusual ? PyObject_GetAttrString(chores, "tasks") : Py_NewRef(tasks);

    bool ok = tasks && commit(tasks, will_wait, NULL), pending = false;
    for (Py_ssize_t i = 0, count = ok ? PyTuple_Size(tasks) : 0; i < count; i++) {
        const Task *task = TASK_OF(tasks, i);
        pending |= task->blocks && (task->state != DONE || task->failure);
    }
    if (ok && (unusual || pending || results != Py_None))
        ok = succeeded(PyObject_CallFunctionObjArgs(conclude, tasks, chores, pending ? Py_True : Py_False,
                                                    results, NULL));
    Py_XDECREF(tasks);
    Py_XDECREF(chores);
    return ok;
}

static PyObject *py_launch(FAST_ARGUMENTS)
{
    return expect(n, 4) && launch(args[0], args[1], args[2] == Py_True, args[3]) ? Py_NewRef(Py_None) : NULL;
}

static bool launch_alone(PyObject *member, PyObject *queue, PyObject *calls)
{
    PyObject *task = (PyObject *)new_task(member, queue, calls);
    PyObject *tasks = task ? PyTuple_Pack(1, task) : NULL;
    bool ok = tasks && launch(tasks, Py_None, true, Py_None);
    Py_XDECREF(tasks);
    Py_XDECREF(task);
    return ok;
}

/* submit(member, queue, calls, scope[, depth]) */
static PyObject *submit(FAST_ARGUMENTS)
{
    PyObject *site = n == 5 || expect(n, 4) ? find_site(n == 5 ? args[4] : NULL) : NULL;
    if (!site)
        return NULL;
    PyObject *member = args[0], *queue = args[1], *calls = args[2];
    for (Py_ssize_t i = 0, count = PyTuple_Size(calls); i < count; i++)
        assign(&((Call *)PyTuple_GetItem(calls, i))->site, site);
    Py_DECREF(site);

    int capturing = is_capturing((Queue *)queue);
    PyObject *group = capturing < 0 ? NULL : PyObject_GetAttr(args[3], GROUP);
    bool ok = group != NULL;
    if (ok && (group != Py_None || capturing || ((Member *)member)->exchanges_checks))
        ok = succeeded(PyObject_CallFunctionObjArgs(defer, member, queue, calls, group,
                                                    capturing ? Py_True : Py_False, NULL));
    else if (ok)
        ok = launch_alone(member, queue, calls);
    Py_XDECREF(group);
    return ok ? Py_NewRef(Py_None) : NULL;
}

static PyObject *use_launcher(FAST_ARGUMENTS)
{
    if (!expect(n, 5) || !(GROUP = PyUnicode_InternFromString("group")))
        return NULL;
    assign(&defer, args[0]);
    assign(&Chores, args[1]);
    assign(&conclude, args[2]);
    assign(&unfinished, args[3]);
    return use_sites(args[4]) ? Py_NewRef(Py_None) : NULL;
}

PyMethodDef submit_functions[] = {
    {"submit", FAST(submit), NULL},
    {"launch", FAST(py_launch), NULL},
    {"use_launcher", FAST(use_launcher), NULL},
    {0},
};
