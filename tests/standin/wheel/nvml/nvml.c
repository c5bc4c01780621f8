/* A libnvidia-ml.so.1 for NCCL, which asks it how the GPUs are joined: by PCIe 5, without NVLink.
 *
 * NVML's header is in none of the wheels, so the types are spelled out. NCCL treats a function that
 * is missing here as one that an old driver lacks. */
#include <stdio.h>

#include "../../bridge.h"

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6 };
enum { PEER_ACCESS_OK = 0, PEER_ACCESS_NOT_SUPPORTED = 5 };

typedef const char *handle; /* into `devices`; NVML sees them all, whatever CUDA_VISIBLE_DEVICES is */
static const char devices[MAX_DEVICES];

static unsigned installed(void) { return (unsigned)standin_setting("STANDIN_DEVICES", 4); }

#pragma GCC visibility push(default)

int nvmlInit_v2(void) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }

const char *nvmlErrorString(int code) { return code == NOT_FOUND ? "Not Found" : "Not Supported"; }

int nvmlSystemGetDriverVersion(char *text, unsigned capacity)
{
    snprintf(text, capacity, "stand-in");
    return SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned *count)
{
    *count = installed();
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex(unsigned index, handle *device)
{
    if (index >= installed())
        return NOT_FOUND;
    *device = &devices[index];
    return SUCCESS;
}

int nvmlDeviceGetHandleByPciBusId(const char *text, handle *device)
{
    unsigned bus;
    if (sscanf(text, "%*x:%x", &bus) != 1)
        return NOT_FOUND;
    return nvmlDeviceGetHandleByIndex(bus - FIRST_PCI_BUS, device);
}

int nvmlDeviceGetIndex(handle device, unsigned *index)
{
    *index = (unsigned)(device - devices);
    return SUCCESS;
}

int nvmlDeviceGetName(handle device, char *name, unsigned capacity)
{
    snprintf(name, capacity, DEVICE_NAME);
    return SUCCESS;
}

int nvmlDeviceGetCudaComputeCapability(handle device, int *major, int *minor)
{
    int capability = (int)standin_setting("STANDIN_COMPUTE_CAPABILITY", 90);
    *major = capability / 10;
    *minor = capability % 10;
    return SUCCESS;
}

int nvmlDeviceGetP2PStatus(handle device, handle peer, int kind_of_access, int *status)
{
    bool can = device == peer || standin_setting("STANDIN_PEER_ACCESS", 0);
    *status = can ? PEER_ACCESS_OK : PEER_ACCESS_NOT_SUPPORTED;
    return SUCCESS;
}

int nvmlDeviceGetCurrPcieLinkGeneration(handle device, unsigned *generation)
{
    *generation = 5;
    return SUCCESS;
}

int nvmlDeviceGetCurrPcieLinkWidth(handle device, unsigned *lanes)
{
    *lanes = 16;
    return SUCCESS;
}

#define UNSUPPORTED(name) int name(void) { return NOT_SUPPORTED; }

UNSUPPORTED(nvmlDeviceGetFieldValues)
UNSUPPORTED(nvmlDeviceGetGpuFabricInfoV)
UNSUPPORTED(nvmlDeviceGetMemoryErrorCounter)
UNSUPPORTED(nvmlDeviceGetNvLinkCapability)
UNSUPPORTED(nvmlDeviceGetNvLinkRemoteDeviceType)
UNSUPPORTED(nvmlDeviceGetNvLinkRemotePciInfo)
UNSUPPORTED(nvmlDeviceGetNvLinkState)
UNSUPPORTED(nvmlDeviceGetPciInfo_v3)
UNSUPPORTED(nvmlDeviceGetPciInfoExt)
UNSUPPORTED(nvmlDeviceGetPcieLinkMaxSpeed)
UNSUPPORTED(nvmlDeviceGetPlatformInfo)

#pragma GCC visibility pop
