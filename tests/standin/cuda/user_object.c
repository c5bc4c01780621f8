/* User objects: how a program learns that a graph, and all that was made from it, is gone.
 * Each is work that never runs, so it lives as long as a node or a launch of its graph. */
#include "driver.h"

struct user_object {
    struct work work;
    CUhostFn destroy;
    void *pointer;
    CUuserObject handle;
};

static void do_nothing(struct work *work) { (void)work; }

/* The driver calls it later, on a thread of its own, where no CUDA call is allowed. */
static void *call_destructor(void *argument)
{
    struct user_object *object = argument;
    inside_host_function = true;
    standin_sleep(1e-3);
    object->destroy(object->pointer);
    free(object);
    return NULL;
}

static void destroy_object(struct work *work)
{
    struct user_object *copy = standin_calloc(1, sizeof *copy);
    memcpy(copy, work, sizeof *copy);
    standin_handle_drop(copy->handle);
    standin_start_thread(call_destructor, copy);
}

CUresult cuUserObjectCreate(CUuserObject *handle, void *pointer, CUhostFn destroy,
                            unsigned references, unsigned flags)
{
    DRIVER_CALL();
    REQUIRE(handle && destroy && references == 1 && flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
    struct user_object *object = standin_work_new(sizeof *object, do_nothing);
    object->work.prompt = true;
    object->work.destroy = destroy_object;
    object->destroy = destroy;
    object->pointer = pointer;
    *handle = object->handle = standin_handle_new(HANDLE_USER_OBJECT, object);
    return CUDA_SUCCESS;
}

/* Only for a graph that is still being captured. */
CUresult cuGraphRetainUserObject(CUgraph graph_handle, CUuserObject handle, unsigned count,
                                 unsigned flags)
{
    DRIVER_CALL();
    struct CUgraph_st *graph = standin_handle_object(HANDLE_GRAPH, graph_handle);
    struct user_object *object = standin_handle_object(HANDLE_USER_OBJECT, handle);
    REQUIRE(graph && object && count == 1 && graph->lanes[0]->capture == graph);
    graph->objects = standin_resize(graph->objects, graph->object_count + 1, sizeof object);
    graph->objects[graph->object_count++] = &object->work;
    object->work.references += flags != CU_GRAPH_USER_OBJECT_MOVE;
    return CUDA_SUCCESS;
}
