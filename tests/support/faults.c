/* A library that fails in every way that the evidence must explain. */
#ifdef _WIN32
#include <windows.h>
#define EXPORT __declspec(dllexport)
#define nap() Sleep(60000)
#else
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>
#define EXPORT
#define nap() sleep(60)
#endif
#include <stdio.h>
#include <stdlib.h>

static volatile int zero;

EXPORT void fault_segv(void) { *(volatile int *)0 = 0; }
EXPORT void fault_abort(void) { abort(); }
EXPORT int fault_divide(void) { return 7 / zero; }
#ifdef __aarch64__ /* where a trap is a breakpoint */
EXPORT void fault_illegal(void) { __asm__ volatile(".inst 0"); }
#else
EXPORT void fault_illegal(void) { __builtin_trap(); }
#endif
EXPORT void fault_bad_call(void) { ((void (*)(void))8)(); zero = 0; }
EXPORT void fault_null_call(void) { ((void (*)(void))(size_t)zero)(); zero = 0; }

EXPORT int fault_overflow(void) {
    volatile char room[512] = {0};
    return fault_overflow() + room[zero];
}

static void announce(void) {
    puts("stuck");
    fflush(stdout);
}

EXPORT void fault_sleep(void) { for (announce();;) nap(); }
EXPORT void fault_spin(void) { for (announce();;) zero = 0; }

/* The fault comes on a thread that Python has never seen, while the caller waits. */
#ifdef _WIN32
EXPORT void on_thread(void *fault) {
    WaitForSingleObject(CreateThread(NULL, 0, fault, NULL, 0, NULL), INFINITE);
}

EXPORT void on_many_threads(void *fault) {
    for (int i = 0; i < 7; i++) CreateThread(NULL, 0, fault, NULL, 0, NULL);
    on_thread(fault);
}
#else
EXPORT void on_thread(void *fault) {
    pthread_t thread;
    pthread_create(&thread, NULL, fault, NULL);
    pthread_join(thread, NULL);
}

void on_many_threads(void *fault) {
    pthread_t thread;
    for (int i = 0; i < 8; i++) pthread_create(&thread, NULL, fault, NULL);
    pthread_join(thread, NULL);
}

int fault_bus(void) {
    return *(volatile int *)mmap(NULL, 4096, PROT_READ, MAP_SHARED, fileno(tmpfile()), 0);
}

/* The C library aborts while it holds the heap's lock. */
void fault_double_free(void) {
    void *volatile block = malloc(5000), *volatile fence = malloc(5000);
    free(block);
    free(block);
    free(fence);
}

/* An abort whose stack can't be walked to its end. */
void fault_smash(void) {
    void **frame = __builtin_frame_address(0);
    frame[0] = frame[1] = (void *)16;
    abort();
}

void fault_deaf(void) {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, NULL);
    fault_sleep();
}

#ifdef STUCK_LOADING
__attribute__((constructor)) static void on_load(void) { fault_sleep(); }
#endif
#endif
