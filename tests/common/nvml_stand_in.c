/* A stand-in for libnvidia-ml, with two cards. The second is split by MIG, and one of its two slots is in use.
 *
 * A call fails with the code in the file $NVML_FAULTS/<call>-<device>, and hangs for as long as that file holds -1.
 * The file $NVML_FAULTS/pcie may hold the bytes that the first card has received, and the bits that it counts them in.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { OK, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6 };
enum { PLAIN = 1, SPLIT, SLICE };
enum { UNSIGNED_INT = 1, UNSIGNED_LONG_LONG = 3 };
#define GIB (1ULL << 30)

typedef uintptr_t device;
typedef struct { unsigned version; unsigned long long total, reserved, free, used; } memory_v2;
typedef struct { unsigned long long total, free, used; } memory_v1;
typedef struct { unsigned gpu, memory; } utilization;
typedef struct { unsigned id, scope; long long time, latency; int type, status; unsigned long long value; } field;

static int fault(const char *call, device which) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%s-%d", getenv("NVML_FAULTS"), call, (int)which);
  for (;; usleep(10000)) {
    int code = OK;
    FILE *file = fopen(path, "r");
    if (!file) return OK;
    if (fscanf(file, "%d", &code) != 1) code = OK;
    fclose(file);
    if (code != -1) return code;
  }
}

const char *nvmlErrorString(int code) { return "stand-in error"; }
int nvmlInitWithFlags(unsigned flags) { return fault("init", 0); }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return fault("count", 0); }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, device *found) { return fault("handle", *found = index + 1); }
int nvmlDeviceGetMaxMigDeviceCount(device which, unsigned *count) { *count = 2; return OK; }

int nvmlDeviceGetUUID(device which, char *uuid, unsigned size) {
  snprintf(uuid, size, "%s", which == PLAIN ? "GPU-plain" : which == SPLIT ? "GPU-split" : "MIG-slice");
  return OK;
}

int nvmlDeviceGetMigMode(device which, unsigned *current, unsigned *pending) {
  *current = *pending = 1;
  return which == SPLIT ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetMigDeviceHandleByIndex(device card, unsigned slot, device *found) {
  *found = SLICE;
  return slot == 1 ? OK : NOT_FOUND;
}

int nvmlDeviceGetMemoryInfo(device which, memory_v1 *memory) {
  *memory = (memory_v1){.total = (which == SLICE ? 10 : 80) * GIB, .used = which * GIB};
  return which == SPLIT ? NO_PERMISSION : fault("memory", which);
}

#ifndef OLD_DRIVER
int nvmlDeviceGetMemoryInfo_v2(device which, memory_v2 *memory) {
  memory_v1 old;
  int code = nvmlDeviceGetMemoryInfo(which, &old);
  *memory = (memory_v2){.total = old.total, .reserved = GIB / 2, .used = old.used - GIB / 2};
  return code;
}
#endif

int nvmlDeviceGetUtilizationRates(device which, utilization *rates) {
  rates->gpu = 37;
  return which == PLAIN ? fault("utilization", which) : NOT_SUPPORTED;
}

static void count_received(unsigned long long *value) {
  char path[4096];
  snprintf(path, sizeof path, "%s/pcie", getenv("NVML_FAULTS"));
  FILE *file = fopen(path, "r");
  if (!file) return;
  int bits;
  if (fscanf(file, "%llu %d", value, &bits) == 2) *value &= ~0ULL >> (64 - bits);
  fclose(file);
}

/* The split card keeps its PCIe counters in 32 bits. */
int nvmlDeviceGetFieldValues(device which, int count, field *fields) {
  for (int each = 0; each < count; each++) {
    fields[each].status = which == SLICE ? NOT_SUPPORTED : OK;
    fields[each].type = which == PLAIN ? UNSIGNED_LONG_LONG : UNSIGNED_INT;
    fields[each].value = (each + 5) * GIB;
  }
  if (which == PLAIN) count_received(&fields[0].value);
  return fault("fields", which);
}
