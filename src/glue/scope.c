/* What the open `with` blocks have chosen: current streams, a group, deterministic mode.
 *
 * Each belongs to the thread that entered its block. A stream or group that was entered in an
 * asyncio task belongs to that task alone; the mode also passes to the tasks that it starts. */
#include "core.h"

static PyObject *get_variable, *set_variable; /* the methods of a ContextVar */
static Scope *plain;                          /* nothing has been chosen */
static PyObject *ASYNCIO;

static Scope *new_scope(PyObject *queues, PyObject *deterministic, void *group)
{
    Scope *scope = NEW_OBJECT(ScopeType, Scope, group);
    if (scope) {
        assign(&scope->queues, queues);
        assign(&scope->deterministic, deterministic);
        assign(&scope->group, group);
        scope->thread = PyThread_get_thread_ident();
    }
    return scope;
}

bool prepare_scopes(void)
{
    PyObject *none = PyTuple_New(0), *module = PyImport_ImportModule("contextvars");
    PyObject *type = module ? PyObject_GetAttrString(module, "ContextVar") : NULL;
    plain = none && type ? new_scope(none, Py_None, Py_None) : NULL;
    PyObject *name = plain ? Py_BuildValue("(s)", "pynccl") : NULL;
    PyObject *options = name ? Py_BuildValue("{sO}", "default", plain) : NULL;
    PyObject *variable = options ? PyObject_Call(type, name, options) : NULL;
    bool ok = variable && (ASYNCIO = PyUnicode_InternFromString("asyncio")) &&
              (get_variable = PyObject_GetAttrString(variable, "get")) &&
              (set_variable = PyObject_GetAttrString(variable, "set"));
    PyObject *used[] = {variable, options, name, type, module, none};
    for (size_t i = 0; i < sizeof used / sizeof *used; i++)
        Py_XDECREF(used[i]);
    return ok;
}

static Scope *inherited_scope(void) { return (Scope *)PyObject_CallNoArgs(get_variable); }

bool enter_scope(Scope *scope) { return succeeded(PyObject_CallFunctionObjArgs(set_variable, scope, NULL)); }

bool is_current_scope(Scope *scope)
{
    Scope *found = inherited_scope();
    Py_XDECREF((PyObject *)found);
    return found == scope;
}

Scope *changed_scope(Scope *old, PyObject *queues, PyObject *deterministic, void *group)
{
    if (!LENGTH(queues) && deterministic == Py_None && group == Py_None)
        return (Scope *)Py_NewRef((PyObject *)plain);
    bool has_asyncio = PyDict_GetItem(PyImport_GetModuleDict(), ASYNCIO);
    PyObject *task = has_asyncio ? PyObject_CallNoArgs(hooks.running_task) : Py_NewRef(Py_None);
    Scope *scope = task ? new_scope(queues, deterministic, group) : NULL;
    if (scope && task != Py_None) {
        assign(&scope->task, task);
        assign(&scope->outside, is_set(old->outside) ? old->outside : old);
    }
    Py_XDECREF(task);
    return scope;
}

static Scope *replace(Scope *old, Scope *new)
{
    Py_DECREF(old);
    return new;
}

/* Python copies a context into the tasks that it starts, and into some threads. */
Scope *current_scope(void)
{
    Scope *scope = inherited_scope();
    if (!scope || scope == plain)
        return scope;
    if (scope->thread != PyThread_get_thread_ident())
        return replace(scope, (Scope *)Py_NewRef((PyObject *)plain));
    if (is_set(scope->task)) {
        PyObject *task = PyObject_CallNoArgs(hooks.running_task);
        if (task != scope->task)
            scope = replace(scope, task ? new_scope(scope->outside->queues, scope->deterministic, scope->outside->group) : NULL);
        Py_XDECREF(task);
    }
    if (scope && is_set(scope->group) && !scope->group->open)
        scope = replace(scope, changed_scope(scope, scope->queues, scope->deterministic, Py_None));
    return scope;
}

static PyObject *py_current_scope(PyObject *module, PyObject *unused)
{
    (void)module, (void)unused;
    return (PyObject *)current_scope();
}

/* change_scope(old, queues, deterministic) */
static PyObject *change_scope(FAST_ARGUMENTS)
{
    Scope *scope = expect(n, 3) ? changed_scope((Scope *)args[0], args[1], args[2], ((Scope *)args[0])->group) : NULL;
    bool ok = scope && enter_scope(scope);
    Py_XDECREF((PyObject *)scope);
    return ok ? Py_NewRef(Py_None) : NULL;
}

PyMethodDef scope_functions[] = {
    {"current_scope", py_current_scope, METH_NOARGS, NULL},
    {"change_scope", FAST(change_scope), NULL},
    {0},
};
