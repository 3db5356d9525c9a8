/* A Vulkan driver that fails on demand. It wraps a real one, whose path is the macro REAL.
 *
 * While the file named by GPU_FAULT_FILE exists, its first word says what goes wrong:
 *   segv, abort, hang   in the thread that submits work
 *   lost                that submission and every later one in the process: VK_ERROR_DEVICE_LOST
 *   memory              each allocation: VK_ERROR_OUT_OF_DEVICE_MEMORY
 *   free                a segfault as device memory is freed
 *   wrong               no shader runs, so results are stale or zero, and no error says so
 *   large               the same, but only for work of over 256 groups, so a small model passes
 *   slow                each submission takes 50 ms longer
 *   compile             each shader takes a second longer to compile
 * If the second word is "once", the fault deletes the file.
 * Each fault appends the id of its process to the file named by GPU_FAULT_LOG, if there is one. */
#include <dlfcn.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define VK_ERROR_OUT_OF_DEVICE_MEMORY (-2)
#define VK_ERROR_DEVICE_LOST (-4)
#define MOST_GROUPS_IN_SMALL_WORK 256

typedef void *Finder(void *owner, const char *name);

static struct {
    Finder *find_for_device;
    int (*submit)(void *, uint32_t, const void *, uint64_t);
    int (*allocate)(void *, const void *, const void *, void *);
    void (*free)(void *, uint64_t, const void *);
    void (*dispatch)(void *, uint32_t, uint32_t, uint32_t);
    int (*compile)(void *, uint64_t, uint32_t, const void *, const void *, void *);
} real;

static FILE *open_named_by(const char *variable, const char *mode) {
    return getenv(variable) != NULL ? fopen(getenv(variable), mode) : NULL;
}

static bool ordered(const char *fault) {
    char first[16] = "", second[16] = "";
    FILE *file = open_named_by("GPU_FAULT_FILE", "r");
    if (file == NULL) return false;
    bool now = fscanf(file, "%15s %15s", first, second) > 0 && strcmp(first, fault) == 0;
    fclose(file);
    /* Of several processes, only the one that deletes the file gets the fault. */
    if (now && strcmp(second, "once") == 0) now = unlink(getenv("GPU_FAULT_FILE")) == 0;
    if (now && (file = open_named_by("GPU_FAULT_LOG", "a")) != NULL) {
        fprintf(file, "%ld\n", (long)getpid());
        fclose(file);
    }
    return now;
}

/* These are exported so that native stacks can name them. */

int flaky_queue_submit(void *queue, uint32_t count, const void *work, uint64_t fence) {
    static bool gone;
    if (ordered("segv")) return *(volatile int *)NULL;
    if (ordered("abort")) abort();
    if (ordered("hang"))
        while (true) sleep(60);
    if (ordered("slow")) usleep(50 * 1000);
    gone = gone || ordered("lost");
    return gone ? VK_ERROR_DEVICE_LOST : real.submit(queue, count, work, fence);
}

int flaky_allocate(void *device, const void *request, const void *callbacks, void *memory) {
    if (ordered("memory")) return VK_ERROR_OUT_OF_DEVICE_MEMORY;
    return real.allocate(device, request, callbacks, memory);
}

void flaky_free(void *device, uint64_t memory, const void *callbacks) {
    if (ordered("free")) memory = *(volatile uint64_t *)NULL;
    real.free(device, memory, callbacks);
}

void flaky_dispatch(void *commands, uint32_t x, uint32_t y, uint32_t z) {
    bool large = (uint64_t)x * y * z > MOST_GROUPS_IN_SMALL_WORK;
    bool skipped = ordered("wrong") || (large && ordered("large"));
    if (!skipped) real.dispatch(commands, x, y, z);
}

int flaky_compile(void *device, uint64_t cache, uint32_t count, const void *requests,
                  const void *callbacks, void *pipelines) {
    if (ordered("compile")) sleep(1);
    return real.compile(device, cache, count, requests, callbacks, pipelines);
}

static Finder find_for_device;

static void *wrap(const char *name, void *function) {
    const struct {
        const char *name;
        void *slot, *ours;
    } wrapped[] = {
        {"vkGetDeviceProcAddr", &real.find_for_device, find_for_device},
        {"vkQueueSubmit", &real.submit, flaky_queue_submit},
        {"vkAllocateMemory", &real.allocate, flaky_allocate},
        {"vkFreeMemory", &real.free, flaky_free},
        {"vkCmdDispatch", &real.dispatch, flaky_dispatch},
        {"vkCreateComputePipelines", &real.compile, flaky_compile},
    };
    for (size_t i = 0; function != NULL && i < sizeof wrapped / sizeof *wrapped; i++)
        if (strcmp(name, wrapped[i].name) == 0) {
            memcpy(wrapped[i].slot, &function, sizeof function);
            return wrapped[i].ours;
        }
    return function;
}

static void *find_for_device(void *device, const char *name) {
    return wrap(name, real.find_for_device(device, name));
}

/* What the Vulkan loader looks for in a driver. */

#define SAME_IN_REAL(type) ((type)dlsym(dlopen(REAL, RTLD_NOW), __func__))

int vk_icdNegotiateLoaderICDInterfaceVersion(uint32_t *version) {
    return SAME_IN_REAL(int (*)(uint32_t *))(version);
}

void *vk_icdGetInstanceProcAddr(void *instance, const char *name) {
    return wrap(name, SAME_IN_REAL(Finder *)(instance, name));
}

void *vk_icdGetPhysicalDeviceProcAddr(void *instance, const char *name) {
    return SAME_IN_REAL(Finder *)(instance, name);
}
