// Runs the kernel's own source on the host, for every thread in turn.

#include <stdio.h>
#include <stdlib.h>

#define __device__
#define __global__
#define __grid_constant__
#define AT(Unit, address) (*static_cast<Unit*>(checked(address, sizeof(Unit), alignof(Unit))))

struct Allocation {
    // As the GPU addresses it.
    unsigned long long start, end;
    char* on_host;
};

static struct { unsigned x; } gridDim, blockDim, blockIdx, threadIdx;
static const Allocation *first_allocation, *end_of_allocations;

// A GPU would lose its context here, so the test ends.
static inline void* checked(unsigned long long address, unsigned bytes, unsigned alignment) {
    for (const Allocation* it = first_allocation; it < end_of_allocations; it++) {
        if (it->start <= address && address + bytes <= it->end && address % alignment == 0) {
            return it->on_host + (address - it->start);
        }
    }
    fprintf(stderr, "the kernel's %u bytes at %#llx are unaligned, or not the GPU's or pinned\n", bytes, address);
    abort();
}

#include "copy.cu"

extern "C" unsigned long kernel_parameter_bytes() { return sizeof(Launch); }

// Threads run backwards, since a GPU promises no order.
extern "C" void run_kernel(const Launch* launch, unsigned blocks, unsigned threads,
                           const Allocation* allocations, unsigned long count) {
    first_allocation = allocations, end_of_allocations = allocations + count;
    gridDim.x = blocks, blockDim.x = threads;
    for (blockIdx.x = blocks; blockIdx.x-- > 0;) {
        for (threadIdx.x = threads; threadIdx.x-- > 0;) {
            kvrelay_copy(*launch);
        }
    }
}
