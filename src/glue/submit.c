/* From a public call to commit. Read it from the bottom up.
 *
 * Every call passes here, so the usual case is kept short. At each step, whatever else is needed is
 * done by a Python function of _comm/, which _comm/call.py names with use_python. */
#include "core.h"

static struct {
    PyObject *inherited_scope, *current_scope, *begin, *convert, *make_plan, *new_result, *as_given,
        *blame, *defer, *Chores, *conclude, *unfinished, *site_of, *int_operand;
} python;

#define PYTHON(function, ...) PyObject_CallFunctionObjArgs(python.function, __VA_ARGS__, NULL)
#define BOOL(value) ((value) ? Py_True : Py_False)

/* `results` and `joins` are those of launch() in _glue.pyi. */
static bool launch(PyObject *tasks, PyObject *results, bool will_wait, PyObject *joins)
{
    bool unusual = PyList_Size(python.unfinished) || joins != Py_None;
    for (Py_ssize_t i = 0, count = PyTuple_Size(tasks); i < count; i++)
        unusual |= TASK_OF(tasks, i)->chores;
    PyObject *chores = unusual ? PYTHON(Chores, tasks, joins) : Py_NewRef(Py_None);
    /* Staging puts other tasks in their place. */
    tasks = !chores ? NULL : unusual ? PyObject_GetAttrString(chores, "tasks") : Py_NewRef(tasks);

    bool ok = tasks && commit(tasks, will_wait, NULL), pending = false;
    for (Py_ssize_t i = 0, count = ok ? PyTuple_Size(tasks) : 0; i < count; i++) {
        const Task *task = TASK_OF(tasks, i);
        pending |= task->blocks && (task->state != DONE || task->failure);
    }
    if (ok && (unusual || pending || results != Py_None))
        ok = succeeded(PYTHON(conclude, tasks, chores, BOOL(pending), results));
    Py_XDECREF(tasks);
    Py_XDECREF(chores);
    return ok;
}

static bool launch_alone(Member *member, PyObject *queue, PyObject *calls)
{
    PyObject *task = (PyObject *)new_task((PyObject *)member, queue, calls);
    PyObject *tasks = task ? PyTuple_Pack(1, task) : NULL;
    bool ok = tasks && launch(tasks, Py_None, true, Py_None);
    Py_XDECREF(tasks);
    Py_XDECREF(task);
    return ok;
}

static bool record(Group *group, Member *member, PyObject *queue, PyObject *calls)
{
    PyObject *entry = PyTuple_Pack(3, member, queue, calls);
    bool ok = entry && !PyList_Append(group->entries, entry);
    Py_XDECREF(entry);
    return ok;
}

/* Launches the parts of one call, or records them in the open group. */
static bool submit(Member *member, PyObject *queue, PyObject *calls, Scope *scope, PyObject *depth)
{
    PyObject *site = find_site(python.site_of, depth);
    if (!site)
        return false;
    for (Py_ssize_t i = 0, count = PyTuple_Size(calls); i < count; i++)
        assign(&((Call *)PyTuple_GetItem(calls, i))->site, site);
    Py_DECREF(site);

    Group *group = scope->group;
    int capturing = is_capturing((Queue *)queue);
    if (!capturing && !is_set(group) && !member->exchanges_checks)
        return launch_alone(member, queue, calls);
    int claimed = !capturing && is_set(group) ? claim_spans(group->reads, group->writes, calls) : 0;
    if (capturing < 0 || claimed)
        return claimed > 0 && record(group, member, queue, calls);
    return succeeded(PYTHON(defer, member, queue, calls, group, BOOL(capturing)));
}

/* What the open `with` blocks have chosen, and the queue that a call is to run on. */
static Scope *locate(Member *member, PyObject *name, PyObject *stream, PyObject **queue)
{
    Scope *scope = (Scope *)PyObject_CallNoArgs(python.inherited_scope);
    bool stands = !scope || !scope->thread ||
                  (scope->thread == PyThread_get_thread_ident() && !is_set(scope->outside) &&
                   (!is_set(scope->group) || scope->group->open));
    if (!stands) {
        Py_DECREF(scope);
        scope = (Scope *)PyObject_CallNoArgs(python.current_scope);
    }
    if (!scope)
        return NULL;
    bool usual = stream == Py_None && member->open && !PyTuple_Size(scope->queues);
    if (!(*queue = usual ? Py_NewRef(member->queue) : PYTHON(begin, member, name, stream, scope)))
        Py_CLEAR(scope);
    return scope;
}

static PyObject *operand(PyObject *x, PyObject *queue, PyObject *stream, bool written)
{
    PyObject *found = unwrap(NULL, x);
    if (found != Py_None)
        return found;
    Py_DECREF(found);
    return PYTHON(convert, x, queue, stream, BOOL(written));
}

/* Makes a complaint about an argument say which call and rank it is about. */
static PyObject *blame(Member *member, PyObject *name)
{
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    bool of_an_argument = type == PyExc_TypeError || type == PyExc_ValueError;
    if (!of_an_argument || succeeded(PYTHON(blame, error, name, member))) {
        PyErr_Restore(type, error, traceback);
    } else {
        Py_DECREF(type);
        Py_DECREF(error);
        Py_XDECREF(traceback);
    }
    return NULL;
}

static PyObject *ONE; /* the depth of the user's frame, seen from a method of Communicator */

/* call(member, name, op, peer, flag, x, out, stream): every call of fixed size on one array. */
static PyObject *py_call(FAST_ARGUMENTS)
{
    if (!expect(n, 8))
        return NULL;
    Member *member = (Member *)args[0];
    PyObject *name = args[1], *x = args[5], *out = args[6], *stream = args[7];
    PyObject *queue = NULL, *source = NULL, *target = NULL, *result = NULL, *call = NULL, *calls = NULL;
    Plan *plan = NULL;

    Scope *scope = locate(member, name, stream, &queue);
    /* What stands for a Python int depends on the call: see _comm/python_ints.py. */
    bool is_int = Py_TYPE(x) != NumpyType && PyLong_Check(x) && !PyBool_Check(x) && x != out;
    if (scope)
        source = is_int ? PYTHON(int_operand, x, member, name, args[2], out) : operand(x, queue, stream, x == out);
    if (source) {
        PyObject *key[] = {python.make_plan, args[0], source, name, args[2], args[3], args[4], scope->deterministic};
        plan = (Plan *)recall(NULL, key, sizeof key / sizeof *key);
    }
    if (plan && out != Py_None) {
        target = out == x ? Py_NewRef(source) : operand(out, queue, stream, true);
        result = Py_NewRef(plan->writes ? out : Py_None);
    } else if (plan) {
        PyObject *pair = PYTHON(new_result, plan, x, source, queue, scope);
        target = pair ? Py_NewRef(PyTuple_GetItem(pair, 0)) : NULL;
        result = pair ? Py_NewRef(PyTuple_GetItem(pair, 1)) : NULL;
        Py_XDECREF(pair);
    }
    bool ok = target && (call = bind_buffers(CallType, plan, source, target)) && (calls = PyTuple_Pack(1, call)) &&
              submit(member, queue, calls, scope, ONE);

    bool maybe_scalar = ok && out == Py_None && (is_int || !PyTuple_Size(plan->out_shape));
    PyObject *returned = !ok            ? blame(member, name)
                         : maybe_scalar ? PYTHON(as_given, result, x, scope, plan)
                                        : Py_NewRef(result);
    void *held[] = {calls, call, result, target, plan, source, queue, scope};
    for (size_t i = 0; i < sizeof held / sizeof *held; i++)
        Py_XDECREF((PyObject *)held[i]);
    return returned;
}

/* repeat(member, name, calls, stream): submits calls that have been bound before. */
static PyObject *py_repeat(FAST_ARGUMENTS)
{
    if (!expect(n, 4))
        return NULL;
    Member *member = (Member *)args[0];
    PyObject *queue = NULL;
    Scope *scope = locate(member, args[1], args[3], &queue);
    bool ok = scope && submit(member, queue, args[2], scope, ONE);
    Py_XDECREF(queue);
    Py_XDECREF((PyObject *)scope);
    return ok ? Py_NewRef(Py_None) : blame(member, args[1]);
}

/* The steps by themselves, for calls that Python puts together. _glue.pyi has their arguments. */

static PyObject *py_locate(FAST_ARGUMENTS)
{
    PyObject *queue;
    Scope *scope = expect(n, 3) ? locate((Member *)args[0], args[1], args[2], &queue) : NULL;
    PyObject *pair = scope ? PyTuple_Pack(2, scope, queue) : NULL;
    if (scope) {
        Py_DECREF(scope);
        Py_DECREF(queue);
    }
    return pair;
}

static PyObject *py_submit(FAST_ARGUMENTS)
{
    bool ok = (n == 5 || expect(n, 4)) &&
              submit((Member *)args[0], args[1], args[2], (Scope *)args[3], n == 5 ? args[4] : NULL);
    return ok ? Py_NewRef(Py_None) : NULL;
}

static PyObject *py_launch(FAST_ARGUMENTS)
{
    return expect(n, 4) && launch(args[0], args[1], args[2] == Py_True, args[3]) ? Py_NewRef(Py_None) : NULL;
}

/* use_python(...): the objects of `python`, in that order. */
static PyObject *use_python(FAST_ARGUMENTS)
{
    if (!expect(n, sizeof python / sizeof(PyObject *)) || !(ONE = PyLong_FromLong(1)) || !prepare_sites())
        return NULL;
    for (Py_ssize_t i = 0; i < n; i++)
        assign((PyObject **)&python + i, args[i]);
    Py_RETURN_NONE;
}

PyMethodDef submit_functions[] = {
    {"call", FAST(py_call), NULL},
    {"repeat", FAST(py_repeat), NULL},
    {"locate", FAST(py_locate), NULL},
    {"submit", FAST(py_submit), NULL},
    {"launch", FAST(py_launch), NULL},
    {"use_python", FAST(use_python), NULL},
    {0},
};
