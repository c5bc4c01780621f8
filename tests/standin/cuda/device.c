/* Starting the driver, and what it says about its devices. */
#include <stdio.h>

#include "driver.h"

pthread_mutex_t driver_lock = PTHREAD_MUTEX_INITIALIZER;
struct machine machine;
_Thread_local bool inside_host_function;
_Thread_local const char *current_call;

static atomic_bool started, forked;

static void note_fork(void) { forked = true; }

bool standin_forked(void) { return forked; }

CUresult driver_admit(const char *function)
{
    current_call = function;
    if (forked)
        return standin_violation(CUDA_ERROR_NOT_INITIALIZED, "%s in a forked child", function);
    if (inside_host_function)
        return standin_violation(CUDA_ERROR_NOT_PERMITTED, "%s in a host function", function);
    return started ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

static CUuuid uuid_of(int physical)
{
    uint64_t halves[2] = {standin_mix(2 * (uint64_t)physical),
                          standin_mix(2 * (uint64_t)physical + 1)};
    CUuuid uuid;
    memcpy(uuid.bytes, halves, sizeof uuid.bytes);
    return uuid;
}

/* The device that one item of CUDA_VISIBLE_DEVICES names, by index or by UUID; or -1. */
static int parse_device(const char *item, size_t length, int installed)
{
    if (length > 0 && strspn(item, "0123456789") >= length)
        return length < 4 && atoi(item) < installed ? atoi(item) : -1;
    for (int physical = 0; length > strlen("GPU-") && physical < installed; physical++) {
        CUuuid uuid = uuid_of(physical);
        char text[48] = "GPU", *end = text + strlen(text);
        for (int i = 0; i < 16; i++) {
            bool dash = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
            end += sprintf(end, "%s%02x", dash ? "-" : "", (unsigned char)uuid.bytes[i]);
        }
        if (!strncmp(text, item, length))
            return physical;
    }
    return -1;
}

static void add_device(int physical)
{
    int ordinal = machine.device_count++;
    machine.devices[ordinal] = (struct CUctx_st){.ordinal = ordinal, .physical = physical};
}

/* As in CUDA, the list ends at its first invalid item, and a repeated device is an error. */
static CUresult find_visible_devices(int installed)
{
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    machine.device_count = 0;
    for (int physical = 0; !list && physical < installed; physical++)
        add_device(physical);
    while (list && *list) {
        size_t length = strcspn(list, ",");
        int physical = parse_device(list, length, installed);
        if (physical < 0)
            break;
        for (int ordinal = 0; ordinal < machine.device_count; ordinal++)
            if (machine.devices[ordinal].physical == physical)
                return CUDA_ERROR_INVALID_DEVICE;
        add_device(physical);
        list += length + (list[length] == ',');
    }
    return machine.device_count ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult standin_start(void)
{
    if (forked)
        return CUDA_ERROR_NOT_INITIALIZED;
    LOCK_DRIVER();
    if (started)
        return CUDA_SUCCESS;
    long long installed = standin_setting("STANDIN_DEVICES", 4);
    TRY(find_visible_devices(installed < MAX_DEVICES ? (int)installed : MAX_DEVICES));
    machine.compute_capability = (int)standin_setting("STANDIN_COMPUTE_CAPABILITY", 90);
    machine.memory_bytes = (size_t)standin_setting("STANDIN_MEMORY", 16LL << 30);
    machine.seed = standin_mix((uint64_t)standin_setting("STANDIN_SEED", 0));
    machine.mean_delay = 1e-6 * (double)standin_setting("STANDIN_DELAY_US", 20);
    pthread_atfork(NULL, NULL, note_fork);
    started = true;
    return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags)
{
    RETURN_IF_FAULT_INJECTED();
    REQUIRE(flags == 0);
    return standin_start();
}

CUresult cuDriverGetVersion(int *version)
{
    RETURN_IF_FAULT_INJECTED();
    REQUIRE(version);
    *version = (int)standin_setting("STANDIN_DRIVER_VERSION", 13000);
    return CUDA_SUCCESS;
}

CUresult find_device(CUdevice ordinal, CUcontext *context)
{
    if (ordinal < 0 || ordinal >= machine.device_count)
        return CUDA_ERROR_INVALID_DEVICE;
    *context = &machine.devices[ordinal];
    return CUDA_SUCCESS;
}

CUresult standin_adopt_device(int device, struct device_identity *identity)
{
    TRY(standin_start());
    LOCK_DRIVER();
    CUcontext context;
    TRY(find_device(device, &context));
    context->references++;
    *identity = (struct device_identity){context->physical, machine.compute_capability};
    return context->sticky_error;
}

CUresult cuDeviceGetCount(int *count)
{
    DRIVER_CALL();
    REQUIRE(count);
    *count = machine.device_count;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    DRIVER_CALL();
    CUcontext context;
    TRY(find_device(ordinal, &context));
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int capacity, CUdevice device)
{
    DRIVER_CALL();
    CUcontext context;
    TRY(find_device(device, &context));
    REQUIRE(name && capacity > 0);
    snprintf(name, (size_t)capacity, DEVICE_NAME);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device)
{
    DRIVER_CALL();
    CUcontext context;
    TRY(find_device(device, &context));
    *uuid = uuid_of(context->physical);
    return CUDA_SUCCESS;
}

static int pci_bus_of(CUcontext context) { return FIRST_PCI_BUS + context->physical; }

CUresult cuDeviceGetPCIBusId(char *text, int capacity, CUdevice device)
{
    DRIVER_CALL();
    CUcontext context;
    TRY(find_device(device, &context));
    REQUIRE(text && capacity > 0);
    snprintf(text, (size_t)capacity, "0000:%02X:00.0", pci_bus_of(context));
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device)
{
    DRIVER_CALL();
    CUcontext context;
    TRY(find_device(device, &context));
    *bytes = machine.memory_bytes;
    return CUDA_SUCCESS;
}

static int attribute_of(CUcontext context, CUdevice_attribute attribute)
{
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return machine.compute_capability / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return machine.compute_capability % 10;
    case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID: return pci_bus_of(context);
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return 8;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return 2048;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X: return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return INT32_MAX;
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
    case CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY:
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS:
    case CU_DEVICE_ATTRIBUTE_STREAM_PRIORITIES_SUPPORTED: return 1;
    default: return 0; /* no memory pools, no virtual memory management, no multicast, ... */
    }
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device)
{
    DRIVER_CALL();
    CUcontext context;
    TRY(find_device(device, &context));
    REQUIRE(value && attribute > 0);
    *value = attribute_of(context, attribute);
    return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer)
{
    DRIVER_CALL();
    CUcontext context;
    TRY(find_device(device, &context));
    TRY(find_device(peer, &context));
    *can = 0;
    return CUDA_SUCCESS;
}
