// Records when each kernel and each copy of a process ran on the card, for kernel_times.py. CUDA's driver loads it.
//
//   cc -O2 -shared -fPIC -I$cupti/include -I/usr/local/cuda/include kernel_times.c -o kernel_times.so \
//       $cupti/lib/libcupti.so.13 -Wl,-rpath,$cupti/lib
//   KERNEL_TIMES=times.txt CUDA_INJECTION64_PATH=$PWD/kernel_times.so terrace serve ...
//
// A line has the start and the end in nanoseconds, and then a kernel's name and grid, or `copy` and the bytes.
#include <cupti.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { BUFFER_BYTES = 4 << 20, FLUSH_MICROSECONDS = 200000 };

static FILE* out;

static void lend_buffer(uint8_t** buffer, size_t* bytes, size_t* most_records) {
    *buffer = malloc(BUFFER_BYTES), *bytes = BUFFER_BYTES, *most_records = 0;
}

static void write_records(CUcontext context, uint32_t stream, uint8_t* buffer, size_t bytes, size_t used) {
    CUpti_Activity* record = NULL;
    while (cuptiActivityGetNextRecord(buffer, used, &record) == CUPTI_SUCCESS) {
        const CUpti_ActivityKernel10* kernel = (void*)record;
        const CUpti_ActivityMemcpy6* copy = (void*)record;
        if (record->kind == CUPTI_ACTIVITY_KIND_MEMCPY)
            fprintf(out, "%" PRIu64 " %" PRIu64 " copy %" PRIu64 "\n", copy->start, copy->end, copy->bytes);
        else
            fprintf(out, "%" PRIu64 " %" PRIu64 " %s %d %d %d\n", kernel->start, kernel->end, kernel->name,
                    kernel->gridX, kernel->gridY, kernel->gridZ);
    }
    fflush(out);
    free(buffer);
}

// A worker may be ended by a signal, so the records cannot wait for its exit.
static void* keep_flushing(void* unused) {
    for (;;) usleep(FLUSH_MICROSECONDS), cuptiActivityFlushAll(0);
}

int InitializeInjection(void) {
    pthread_t flusher;
    out = fopen(getenv("KERNEL_TIMES"), "a");
    return out && !cuptiActivityRegisterCallbacks(lend_buffer, write_records) &&
           !cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) &&
           !cuptiActivityEnable(CUPTI_ACTIVITY_KIND_MEMCPY) && !pthread_create(&flusher, NULL, keep_flushing, NULL);
}
