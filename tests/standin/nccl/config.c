/* ncclConfig_t: which fields a version knows, and which values it takes. */
#include <stdio.h>
#include <strings.h>

#include "library.h"

#define FIELD(name, since, least, most) {#name, offsetof(ncclConfig_t, name), since, least, most}
#define TEXT 1, 0 /* an empty range marks a string */
#define ANY INT_MIN, INT_MAX
#define ROW(...) FIELD(__VA_ARGS__)

static const struct field {
    const char *name;
    size_t offset;
    int since, least, most;
} fields[] = {
    ROW(blocking, 0, 0, 1),
    ROW(cgaClusterSize, 0, 0, INT_MAX),
    ROW(minCTAs, 0, 1, INT_MAX),
    ROW(maxCTAs, 0, 1, INT_MAX),
    ROW(netName, 0, TEXT),
    ROW(splitShare, 0, 0, 1),
    ROW(trafficClass, 22600, ANY),
    ROW(commName, 22700, TEXT),
    ROW(collnetEnable, 22700, 0, 1),
    ROW(CTAPolicy, 22700, 0, 3),
    ROW(shrinkShare, 22700, 0, 1),
    ROW(nvlsCTAs, 22700, 1, INT_MAX),
    ROW(nChannelsPerNetPeer, 22803, 1, INT_MAX),
    ROW(nvlinkCentricSched, 22803, 0, 1),
    ROW(graphUsageMode, 22902, 0, 2),
    ROW(numRmaCtx, 22902, ANY),
    ROW(maxP2pPeers, 23003, ANY),
    ROW(graphStreamOrdering, 23007, ANY),
    ROW(launchOrderImplicit, 23100, ANY),
    ROW(numRmaSig, 23100, ANY),
    ROW(rmaEagerInit, 23100, ANY),
    ROW(hostCftMode, 23100, ANY),
    ROW(nvlsHostMode, 23200, ANY),
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char last_config[2048]; /* a line "name=value" for each field that took effect */

static void note(const char *name, const char *value)
{
    size_t used = strlen(last_config);
    snprintf(last_config + used, sizeof last_config - used, "%s=%s\n", name, value);
}

static ncclResult_t check_field(const ncclConfig_t *config, struct field field)
{
    const void *address = (const char *)config + field.offset;
    /* A field that either side does not know vanishes silently. */
    if (field.offset >= config->size || field.since > library_version ||
        (unsigned)field.since > config->version)
        return ncclSuccess;
    if (field.least > field.most) {
        const char *text = *(const char *const *)address;
        if (text)
            note(field.name, text);
        return ncclSuccess;
    }
    int value = *(const int *)address;
    if (value == NCCL_CONFIG_UNDEF_INT)
        return ncclSuccess;
    if (value < field.least || value > field.most)
        return refuse(ncclInvalidArgument, "config: %s cannot be %d", field.name, value);
    char text[16];
    snprintf(text, sizeof text, "%d", value);
    note(field.name, text);
    return ncclSuccess;
}

static ncclResult_t check_config(const ncclConfig_t *config)
{
    if (config->magic != NCCL_API_MAGIC || config->size < offsetof(ncclConfig_t, splitShare))
        return refuse(ncclInvalidArgument, "config: wrong magic or size");
    for (size_t i = 0; i < LENGTH(fields); i++)
        TRY(check_field(config, fields[i]));
    if (config->minCTAs > config->maxCTAs) /* also when only minCTAs is set */
        return refuse(ncclInvalidArgument, "config: minCTAs is %d, but maxCTAs %d",
                      config->minCTAs, config->maxCTAs);
    return ncclSuccess;
}

static bool is_set_to(const char *variable, const char *value)
{
    return getenv(variable) && !strcasecmp(getenv(variable), value);
}

/* `settings` come in as the defaults for a NULL config. The environment beats the config. */
ncclResult_t parse_config(const ncclConfig_t *config, struct settings *settings)
{
    pthread_mutex_lock(&lock);
    ncclResult_t result = ncclSuccess;
    last_config[0] = '\0';
    if (config && !(result = check_config(config))) {
        settings->blocking = config->blocking != 0;
        settings->split_share = strstr(last_config, "splitShare=1\n");
        settings->implicit_order = strstr(last_config, "launchOrderImplicit=1\n");
        settings->name = strstr(last_config, "commName=") ? config->commName : NULL;
        settings->name_hash = hash_text(settings->name);
    }
    pthread_mutex_unlock(&lock);
    settings->blocking = standin_setting("NCCL_COMM_BLOCKING", settings->blocking);
    settings->implicit_order = library_version >= 22600 &&
        standin_setting("NCCL_LAUNCH_ORDER_IMPLICIT", settings->implicit_order);
    settings->multicast = standin_setting("NCCL_NVLS_ENABLE", 2) != 0;
    settings->checks_globally = is_set_to("NCCL_CHECK_MODE", "DEBUG_GLOBAL");
    settings->checks_pointers = standin_setting("NCCL_CHECK_POINTERS", 0) ||
        settings->checks_globally || is_set_to("NCCL_CHECK_MODE", "DEBUG_LOCAL");
    settings->launch_blocking = standin_setting("CUDA_LAUNCH_BLOCKING", 0);
    return result;
}

/* Called from controls.py. */
__attribute__((visibility("default"))) const char *standin_last_config(void) { return last_config; }
