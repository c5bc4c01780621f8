/* Spans: ranges of addresses, with a quick way to find those that overlap another range.
 * A group keeps what its calls read and write in two of them (_arrays/claims.py). Two more have the
 * borrowed memory of all groups that were launched and not yet waited for.
 *
 * It is a treap: a search tree by `start` and item, kept shallow by giving each node a random priority. */
#include "core.h"

struct node {
    uintptr_t start, stop;
    uintptr_t reach; /* the largest `stop` here or below */
    uint64_t priority;
    PyObject *item;
    struct node *child[2];
};

typedef struct {
    PyObject_HEAD
    struct node *root;
    uint64_t random;
} Spans;

static struct node *with_reach(struct node *node)
{
    node->reach = node->stop;
    for (int side = 0; side < 2; side++)
        if (node->child[side] && node->child[side]->reach > node->reach)
            node->reach = node->child[side]->reach;
    return node;
}

static int side_for(const struct node *root, uintptr_t start, const PyObject *item)
{
    return start != root->start ? start > root->start : (uintptr_t)item >= (uintptr_t)root->item;
}

static struct node *insert(struct node *root, struct node *node)
{
    if (!root)
        return node;
    int side = side_for(root, node->start, node->item);
    struct node *child = root->child[side] = insert(root->child[side], node);
    if (child->priority <= root->priority)
        return with_reach(root);
    root->child[side] = child->child[!side]; /* rotate the child up */
    child->child[!side] = with_reach(root);
    return with_reach(child);
}

/* One tree of two, of which the second comes wholly after the first. */
static struct node *merge(struct node *first, struct node *second)
{
    if (!first || !second)
        return first ? first : second;
    if (first->priority > second->priority) {
        first->child[1] = merge(first->child[1], second);
        return with_reach(first);
    }
    second->child[0] = merge(first, second->child[0]);
    return with_reach(second);
}

/* Removes one range with that start and item. The caller has a reference to the item. */
static struct node *without(struct node *root, uintptr_t start, PyObject *item)
{
    if (!root)
        return NULL;
    if (root->start == start && root->item == item) {
        struct node *rest = merge(root->child[0], root->child[1]);
        Py_DECREF(item);
        PyMem_Free(root);
        return rest;
    }
    int side = side_for(root, start, item);
    root->child[side] = without(root->child[side], start, item);
    return with_reach(root);
}

static bool add(Spans *self, uintptr_t start, uintptr_t stop, PyObject *item)
{
    if (start >= stop)
        return true;
    struct node *node = PyMem_Malloc(sizeof *node);
    if (!node)
        return PyErr_NoMemory();
    self->random = self->random * 6364136223846793005u + 1442695040888963407u;
    *node = (struct node){start, stop, stop, self->random, Py_NewRef(item), {NULL, NULL}};
    self->root = insert(self->root, node);
    return true;
}

/* Whether any range overlaps this one. If `found` is a list, the items of all are added to it. */
static bool find(const struct node *node, uintptr_t start, uintptr_t stop, PyObject *found)
{
    if (!node || node->reach <= start || start >= stop)
        return false;
    bool any = find(node->child[0], start, stop, found);
    if (node->start >= stop || (any && !found))
        return any;
    if (start < node->stop && (!found || PyList_Append(found, node->item)))
        return true;
    return find(node->child[1], start, stop, found) || any || start < node->stop;
}

static void destroy(struct node *node)
{
    if (node) {
        destroy(node->child[0]);
        destroy(node->child[1]);
        Py_DECREF(node->item);
        PyMem_Free(node);
    }
}

static void spans_dealloc(Spans *self)
{
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    destroy(self->root);
    PyObject_Free(self);
    Py_DECREF(type);
}

/* add(start, stop, item) */
static PyObject *spans_add(PyObject *self, PyObject *args)
{
    unsigned long long start, stop;
    PyObject *item;
    bool ok = PyArg_ParseTuple(args, "KKO", &start, &stop, &item) && add((Spans *)self, start, stop, item);
    return ok ? Py_NewRef(Py_None) : NULL;
}

/* find(start, stop): the items whose ranges overlap this one. */
static PyObject *spans_find(PyObject *self, PyObject *args)
{
    unsigned long long start, stop;
    PyObject *found = PyArg_ParseTuple(args, "KK", &start, &stop) ? PyList_New(0) : NULL;
    if (found && find(((Spans *)self)->root, start, stop, found) && PyErr_Occurred())
        Py_CLEAR(found);
    return found;
}

static int spans_bool(PyObject *self) { return ((Spans *)self)->root != NULL; }

static PyObject *spans_clear(PyObject *self, PyObject *unused)
{
    (void)unused;
    struct node *root = ((Spans *)self)->root;
    ((Spans *)self)->root = NULL;
    destroy(root);
    Py_RETURN_NONE;
}

/* ---- The ranges of calls ---- */

#define RANGE(side) (uintptr_t)(side).start, (uintptr_t)(side).stop

static bool may_race(const Spans *reads, const Spans *writes, const struct side *side, bool written)
{
    return find(writes->root, RANGE(*side), NULL) || (written && find(reads->root, RANGE(*side), NULL));
}

/* If the calls are clear of every range that they could race with, this adds them and returns 1. */
int claim_spans(PyObject *read, PyObject *written, PyObject *calls)
{
    Spans *writes = (Spans *)written, *reads = (Spans *)read;
    Py_ssize_t count = LENGTH(calls);
    for (Py_ssize_t i = 0; i < count; i++) {
        Call *call = (Call *)item_of(calls, i);
        if (may_race(reads, writes, &call->in, false) || may_race(reads, writes, &call->out, true))
            return 0;
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        Call *call = (Call *)item_of(calls, i);
        if (!add(reads, RANGE(call->in), (PyObject *)call) || !add(writes, RANGE(call->out), (PyObject *)call))
            return -1;
    }
    return 1;
}

/* An Array orders the work on itself. NumPy's and other libraries' arrays are looked up here. */
static Spans *pending_reads, *pending_writes;

static bool is_borrowed(const struct side *side) { return side->start < side->stop && !side->allocation; }

bool meets_pending(PyObject *calls)
{
    for (Py_ssize_t i = 0; (pending_reads->root || pending_writes->root) && i < LENGTH(calls); i++) {
        const Call *call = (Call *)item_of(calls, i);
        if ((is_borrowed(&call->in) && may_race(pending_reads, pending_writes, &call->in, false)) ||
            (is_borrowed(&call->out) && may_race(pending_reads, pending_writes, &call->out, true)))
            return true;
    }
    return false;
}

/* add_pending(work): enters its calls' borrowed memory. It keeps only the calls that have some. */
static PyObject *add_pending(PyObject *module, PyObject *object)
{
    (void)module;
    Work *work = (Work *)object;
    PyObject *kept = PyList_New(0);
    bool ok = kept != NULL;
    for (Py_ssize_t i = 0; ok && i < PyList_Size(work->calls); i++) {
        Call *call = (Call *)PyList_GetItem(work->calls, i);
        bool in = is_borrowed(&call->in), out = is_borrowed(&call->out);
        ok = (!(in || out) || !PyList_Append(kept, (PyObject *)call)) &&
             (!in || add(pending_reads, RANGE(call->in), object)) &&
             (!out || add(pending_writes, RANGE(call->out), object));
    }
    if (ok)
        assign(&work->calls, kept);
    Py_XDECREF(kept);
    return ok ? Py_NewRef(Py_None) : NULL;
}

/* remove_pending(work): the reverse. It drops the calls. */
static PyObject *remove_pending(PyObject *module, PyObject *object)
{
    (void)module;
    Work *work = (Work *)object;
    for (Py_ssize_t i = 0; is_set(work->calls) && i < LENGTH(work->calls); i++) {
        const Call *call = (Call *)PyList_GetItem(work->calls, i);
        pending_reads->root = without(pending_reads->root, (uintptr_t)call->in.start, object);
        pending_writes->root = without(pending_writes->root, (uintptr_t)call->out.start, object);
    }
    assign(&work->calls, Py_None);
    Py_RETURN_NONE;
}

static PyTypeObject *SpansType;

PyObject *new_spans(void) { return PyType_GenericAlloc(SpansType, 0); }

bool add_spans(PyObject *module)
{
    static PyMethodDef methods[] = {
        {"add", spans_add, METH_VARARGS, NULL},
        {"find", spans_find, METH_VARARGS, NULL},
        {"clear", spans_clear, METH_NOARGS, NULL},
        {0},
    };
    static PyMethodDef functions[] = {
        {"add_pending", add_pending, METH_O, NULL},
        {"remove_pending", remove_pending, METH_O, NULL},
        {0},
    };
    static PyType_Slot slots[] = {{Py_tp_dealloc, spans_dealloc}, {Py_tp_methods, methods},
                                  {Py_nb_bool, spans_bool}, {0}};
    static PyType_Spec spec = {"pynccl._glue.Spans", sizeof(Spans), 0, Py_TPFLAGS_DEFAULT, slots};
    return add_type(module, &spec, &SpansType) && !PyModule_AddFunctions(module, functions) &&
           (pending_reads = (Spans *)new_spans()) && (pending_writes = (Spans *)new_spans()) &&
           !PyModule_AddObjectRef(module, "pending_reads", (PyObject *)pending_reads) &&
           !PyModule_AddObjectRef(module, "pending_writes", (PyObject *)pending_writes);
}
