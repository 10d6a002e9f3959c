// Executes the planner's loop nests. It knows no model, and no direction: each address is the GPU's
// or pinned host memory. `plan.rs` has the same structs.
//
// After a change, run `scripts/build-kernel.py`, which compiles this file to `copy.ptx`.

// The tests run this file on the host, and check every access there.
#ifndef AT
#define AT(Unit, address) (*reinterpret_cast<Unit*>(address))
#endif

typedef unsigned int u32;
typedef unsigned long long u64;

constexpr u32 MOST_LEVELS = 5;
constexpr u32 MOST_SHAPES = 32;
constexpr u32 WARP = 32;
// A thread reads this many units before it writes any, which hides the latency of PCIe.
constexpr u32 UNITS_IN_FLIGHT = 4;

// A loop nest that moves units of `width` bytes. Level 0 is the innermost, and is the run itself.
struct Shape {
    u64 src_strides[MOST_LEVELS];
    u64 dst_strides[MOST_LEVELS];
    u32 counts[MOST_LEVELS];
    u32 levels;
    u64 width;
};

// The work of one warp: `count` units of the nest at `src` and `dst`, from its unit `first` on.
struct alignas(16) Tile {
    u64 src;
    u64 dst;
    u32 first;
    u32 count;
    u64 shape;
};

struct Launch {
    u64 tiles;
    u64 tile_count;
    Shape shapes[MOST_SHAPES];
};
static_assert(sizeof(Tile) == 32 && sizeof(Launch) == 16 + 112 * MOST_SHAPES, "see plan.rs");

struct alignas(16) Bytes16 {
    u64 halves[2];
};

template <typename Unit>
__device__ inline void copy_tile(const Tile& tile, const Shape& shape, u32 lane) {
    for (u32 start = lane; start < tile.count; start += WARP * UNITS_IN_FLIGHT) {
        Unit units[UNITS_IN_FLIGHT];
        u64 destinations[UNITS_IN_FLIGHT];
#pragma unroll
        for (u32 nth = 0; nth < UNITS_IN_FLIGHT; nth++) {
            if (start + nth * WARP < tile.count) {
                u32 rest = tile.first + start + nth * WARP;
                u64 src = tile.src, dst = tile.dst;
#pragma unroll 1
                for (u32 level = 0; level < shape.levels; level++) {
                    // The outermost level needs no division, so a plain run needs none at all.
                    u32 outer = level + 1 < shape.levels ? rest / shape.counts[level] : 0;
                    u64 index = rest - outer * shape.counts[level];
                    src += index * shape.src_strides[level];
                    dst += index * shape.dst_strides[level];
                    rest = outer;
                }
                units[nth] = AT(const Unit, src);
                destinations[nth] = dst;
            }
        }
#pragma unroll
        for (u32 nth = 0; nth < UNITS_IN_FLIGHT; nth++) {
            if (start + nth * WARP < tile.count) {
                AT(Unit, destinations[nth]) = units[nth];
            }
        }
    }
}

extern "C" __global__ void kvrelay_copy(const __grid_constant__ Launch launch) {
    u32 thread = blockIdx.x * blockDim.x + threadIdx.x, lane = thread % WARP;
    u32 warps = gridDim.x * blockDim.x / WARP;
    for (u64 index = thread / WARP; index < launch.tile_count; index += warps) {
        const Tile tile = AT(const Tile, launch.tiles + index * sizeof(Tile));
        const Shape& shape = launch.shapes[tile.shape];
        switch (shape.width) {
            case 16: copy_tile<Bytes16>(tile, shape, lane); break;
            case 8: copy_tile<u64>(tile, shape, lane); break;
            case 4: copy_tile<u32>(tile, shape, lane); break;
            case 2: copy_tile<unsigned short>(tile, shape, lane); break;
            default: copy_tile<unsigned char>(tile, shape, lane);
        }
    }
}
