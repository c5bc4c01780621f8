/* submit: a program gets its buffers, and is launched or recorded in the open group. */
#include "core.h"

enum { PLAN, STAGING, X_INDEX, OUT_INDEX }; /* the items of a part: see _comm/program.py */

static PyObject *operand_of(PyObject *part, int which, PyObject *operands)
{
    PyObject *index = item_of(part, which);
    return index == Py_None ? index : unwrapped(item_of(operands, PyLong_AsSsize_t(index)));
}

static Call *bind_part(PyObject *part, PyObject *operands)
{
    Call *call = bind_buffers((Plan *)item_of(part, PLAN), operand_of(part, X_INDEX, operands),
                              operand_of(part, OUT_INDEX, operands));
    if (call)
        assign(&call->staging, item_of(part, STAGING));
    return call;
}

/* Its task will see whether the arrays are still as they were. */
static Call *copy_recorded(const Call *old)
{
    Call *call = NEW_OBJECT(CallType, Call, target);
    if (call) {
        assign(&call->plan, old->plan), assign(&call->staging, old->staging), assign(&call->comm, old->comm);
        assign(&call->source, old->source), assign(&call->target, old->target);
        call->in = old->in, call->out = old->out, call->blocks = old->blocks;
    }
    return call;
}

/* Without `operands`, the parts are the calls that `prepare` has recorded. */
static PyObject *bind_parts(PyObject *parts, PyObject *operands, bool captured)
{
    bool prepared = operands == Py_None;
    PyObject *site = find_site(prepared ? 1 : 2), *calls = site ? PyTuple_New(LENGTH(parts)) : NULL;
    for (Py_ssize_t i = 0; calls && i < LENGTH(parts); i++) {
        PyObject *part = item_of(parts, i);
        Call *call = prepared ? copy_recorded((Call *)part) : bind_part(part, operands);
        if (!call) {
            Py_CLEAR(calls);
            break;
        }
        assign(&call->site, site);
        call->captured = captured;
        PyTuple_SetItem(calls, i, (PyObject *)call);
    }
    Py_XDECREF(site);
    return calls;
}

/* None if there is nothing more to do. Else the task, which has obstacles or is to be waited for. */
static PyObject *launch(PyObject *comm, PyObject *queue, PyObject *calls)
{
    Task *task = new_task(comm, queue, calls);
    PyObject *tasks = task ? PyTuple_Pack(1, task) : NULL;
    int launched = tasks ? commit(tasks, true) : -1;
    bool is_over = launched > 0 && !needs_wait(task);
    PyObject *left = launched < 0 ? NULL : Py_NewRef(is_over ? Py_None : (PyObject *)task);
    Py_XDECREF(tasks);
    Py_XDECREF((PyObject *)task);
    return left;
}

/* None if they are recorded. Else the calls, at which Python must take a closer look. */
static PyObject *record(PyObject *comm, PyObject *queue, PyObject *calls, Work *group, bool captured)
{
    Py_ssize_t count = LENGTH(calls);
    for (Py_ssize_t i = 0; i < count; i++) {
        assign(&((Call *)item_of(calls, i))->comm, comm);
        assign(&((Call *)item_of(calls, i))->queue, queue);
    }
    int claimed = captured ? 0 : claim_spans(group->reads, group->writes, calls);
    for (Py_ssize_t i = 0; claimed > 0 && i < count; i++)
        claimed = PyList_Append(group->calls, item_of(calls, i)) ? -1 : 1;
    return claimed < 0 ? NULL : Py_NewRef(claimed ? Py_None : calls);
}

static PyObject *submit(PyObject *comm, const Scope *scope, PyObject *queue, PyObject *parts, PyObject *operands)
{
    int capturing = is_capturing((Queue *)queue);
    PyObject *calls = capturing < 0 ? NULL : bind_parts(parts, operands, capturing);
    if (!calls)
        return NULL;
    PyObject *left = !LENGTH(calls) ? Py_NewRef(Py_None)
                     : is_set(scope->group) ? record(comm, queue, calls, scope->group, capturing)
                                            : launch(comm, queue, calls);
    Py_DECREF(calls);
    return left;
}

static PyObject *py_submit(FAST_ARGUMENTS)
{
    return expect(n, 5) ? submit(args[0], (Scope *)args[1], args[2], args[3], args[4]) : NULL;
}

/* find_and_submit(comm, collective, arguments, (x, out)): what `call` in _comm/call.py does when it has
 * no stream to choose, nothing to convert or resolve, and no result to make. Otherwise False. */
static PyObject *find_and_submit(FAST_ARGUMENTS)
{
    if (!expect(n, 4))
        return NULL;
    CommState *comm = (CommState *)args[0];
    PyObject *operands = args[3], *x = item_of(operands, 0), *out = item_of(operands, 1);
    if (!comm->open || !is_buffer(unwrapped(x)) || !is_buffer(unwrapped(out)))
        Py_RETURN_FALSE;
    Scope *scope = current_scope();
    Program *program = scope && !LENGTH(scope->queues) ? find_program(comm, scope, args[1], Py_None, args[2], operands, false) : NULL;
    bool is_ready = program && (program->returns == Py_True) == (out != Py_None);
    PyObject *left = is_ready ? submit(args[0], scope, comm->queue, program->parts, operands)
                              : PyErr_Occurred() ? NULL : Py_NewRef(Py_False);
    Py_XDECREF((PyObject *)program);
    Py_XDECREF((PyObject *)scope);
    return left;
}

PyMethodDef submit_functions[] = {
    {"submit", FAST(py_submit), NULL},
    {"find_and_submit", FAST(find_and_submit), NULL},
    {0},
};
