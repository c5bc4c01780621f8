/* The nodes of a capture, as far as NCCL's own library reads and adds them.
 *
 * A node's handle is its index plus one. A lane runs in order, so a dependency can be added to a
 * stream but never taken away. */
#include "driver.h"

static CUgraphNode handle_of(size_t index) { return (CUgraphNode)(index + 1); }

static CUresult find_node(const struct CUgraph_st *graph, CUgraphNode handle, size_t *index)
{
    *index = (uintptr_t)handle - 1;
    REQUIRE(graph && *index < graph->node_count);
    return CUDA_SUCCESS;
}

/* The last node of the stream's lane. If all that the lane does is wait for a node, it is that
 * one, so that the lane can go. */
CUgraphNode last_node(const struct stream *stream)
{
    const struct CUgraph_st *graph = stream->capture;
    size_t count = 0, last = NO_NODE;
    for (size_t index = graph->node_count; index-- > 0 && count < 2;) {
        struct node node = graph->nodes[index];
        if (graph->lanes[node.lane] == stream && !node.recorded && count++ == 0)
            last = index;
    }
    if (count == 1 && graph->nodes[last].after != NO_NODE)
        last = graph->nodes[last].after;
    return handle_of(last);
}

/* Takes a stream out of its capture, if it joined last and has only waited for one node. */
bool leave_capture(struct stream *stream)
{
    struct CUgraph_st *graph = stream->capture;
    int lane = graph->lane_count - 1;
    if (lane == 0 || graph->lanes[lane] != stream)
        return false;
    struct node *wait = NULL;
    for (struct node *node = graph->nodes; node < graph->nodes + graph->node_count; node++) {
        if (node->lane == lane && wait)
            return false;
        if (node->lane == lane)
            wait = node;
    }
    *wait = (struct node){.after = NO_NODE};
    graph->lane_count--;
    stream->capture = NULL;
    return true;
}

CUresult standin_capture_after(CUstream handle, const CUgraphNode *nodes, size_t count)
{
    LOCK_DRIVER();
    struct stream *stream;
    TRY(find_stream(handle, &stream));
    for (size_t i = 0; i < count; i++) {
        struct node node = {0};
        TRY(find_node(stream->capture, nodes[i], &node.after));
        TRY(capture_node(stream, node, NULL));
    }
    return CUDA_SUCCESS;
}

CUresult standin_add_record_node(CUgraphNode *node, CUgraph handle, CUevent event)
{
    LOCK_DRIVER();
    struct CUgraph_st *graph = standin_handle_object(HANDLE_GRAPH, handle);
    REQUIRE(graph && graph->lanes[0]->capture == graph);
    *node = handle_of(graph->node_count);
    return capture_node(graph->lanes[0], (struct node){.after = NO_NODE, .recorded = event}, NULL);
}

CUresult standin_place_record_node(CUgraph handle, CUgraphNode node, CUgraphNode after)
{
    LOCK_DRIVER();
    struct CUgraph_st *graph = standin_handle_object(HANDLE_GRAPH, handle);
    size_t record, earlier;
    TRY(find_node(graph, node, &record));
    TRY(find_node(graph, after, &earlier));
    REQUIRE(earlier < record && graph->nodes[record].recorded);
    graph->nodes[record].lane = graph->nodes[earlier].lane;
    return CUDA_SUCCESS;
}
