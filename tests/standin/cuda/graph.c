/* Launching captured graphs. Each lane gets a stream of its own, so a missing edge is a race. */
#include "driver.h"

struct executable {
    struct CUgraph_st *graph; /* a copy, whose lanes after the first are private streams */
    CUcontext context;
    struct mark last_launch;
};

void graph_free(struct CUgraph_st *graph)
{
    for (size_t index = 0; index < graph->node_count; index++)
        standin_work_release(graph->nodes[index].work);
    for (size_t index = 0; index < graph->object_count; index++)
        standin_work_release(graph->objects[index]);
    free(graph->objects);
    if (graph->handle)
        standin_handle_drop(graph->handle);
    free(graph->nodes);
    free(graph);
}

static CUresult find_graph(CUgraph handle, struct CUgraph_st **graph)
{
    *graph = standin_handle_object(HANDLE_GRAPH, handle);
    REQUIRE(*graph);
    return (*graph)->lanes[0]->capture == *graph ? CUDA_ERROR_ILLEGAL_STATE : CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph handle)
{
    DRIVER_CALL();
    struct CUgraph_st *graph;
    TRY(find_graph(handle, &graph));
    graph_free(graph);
    standin_gauge_add(GRAPHS, -1);
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *handle, CUgraph graph_handle,
                                     unsigned long long flags)
{
    DRIVER_CALL();
    (void)flags; /* they concern memory nodes, priorities and launches from the device */
    struct CUgraph_st *graph;
    CUcontext context;
    TRY(find_graph(graph_handle, &graph));
    TRY(current_context(&context));
    REQUIRE(handle);

    struct CUgraph_st *copy = standin_calloc(1, sizeof *copy);
    copy->nodes = standin_calloc(graph->node_count, sizeof *copy->nodes);
    for (; copy->node_count < graph->node_count; copy->node_count++) {
        struct node node = copy->nodes[copy->node_count] = graph->nodes[copy->node_count];
        if (node.work)
            node.work->references++;
    }
    copy->objects = standin_calloc(graph->object_count, sizeof *copy->objects);
    for (; copy->object_count < graph->object_count; copy->object_count++)
        (copy->objects[copy->object_count] = graph->objects[copy->object_count])->references++;
    for (copy->lane_count = 1; copy->lane_count < graph->lane_count; copy->lane_count++)
        copy->lanes[copy->lane_count] =
            stream_open(context, CU_STREAM_NON_BLOCKING, LEAST_PRIORITY);

    struct executable *executable = standin_calloc(1, sizeof *executable);
    *executable = (struct executable){.graph = copy, .context = context};
    *handle = standin_handle_new(HANDLE_GRAPH_EXEC, executable);
    standin_gauge_add(GRAPHS, +1);
    return CUDA_SUCCESS;
}

/* Launches of one executable graph never overlap. */
CUresult cuGraphLaunch(CUgraphExec handle, CUstream stream_handle)
{
    DRIVER_CALL();
    struct executable *executable = standin_handle_object(HANDLE_GRAPH_EXEC, handle);
    struct stream *stream;
    REQUIRE(executable);
    TRY(require_current(executable->context));
    TRY(find_current_stream(stream_handle, &stream));
    TRY(forbid_captured_stream(stream));
    TRY(submit_wait(stream, (struct point){.mark = executable->last_launch}));

    struct CUgraph_st *graph = executable->graph;
    struct mark *marks = standin_calloc(graph->node_count, sizeof *marks);
    for (size_t index = 0; index < graph->node_count; index++) {
        struct node node = graph->nodes[index];
        struct mark after = node.external ? event_mark(node.external) : (struct mark){0};
        if (node.after != NO_NODE)
            after = marks[node.after];
        marks[index] = enqueue(node.lane ? graph->lanes[node.lane] : stream, after, node.work);
        if (node.recorded)
            set_event_mark(node.recorded, marks[index]);
    }
    free(marks);
    for (size_t index = 0; index < graph->object_count; index++)
        enqueue(stream, (struct mark){0}, graph->objects[index]);
    executable->last_launch = stream_end(stream);
    return CUDA_SUCCESS;
}

/* A launch in flight still finishes. */
CUresult cuGraphExecDestroy(CUgraphExec handle)
{
    DRIVER_CALL();
    struct executable *executable = standin_handle_object(HANDLE_GRAPH_EXEC, handle);
    REQUIRE(executable);
    standin_handle_drop(handle);
    for (int lane = 1; lane < executable->graph->lane_count; lane++)
        stream_close(executable->graph->lanes[lane]);
    graph_free(executable->graph);
    free(executable);
    standin_gauge_add(GRAPHS, -1);
    return CUDA_SUCCESS;
}
