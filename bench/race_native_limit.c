/* The least time that one core takes to read a block of memory again and again, doing nothing else. */
#include <stddef.h>
#include <time.h>

#ifdef __AVX512F__
typedef unsigned vector __attribute__((vector_size(64)));
#elif defined __AVX2__
typedef unsigned vector __attribute__((vector_size(32)));
#else
typedef unsigned vector __attribute__((vector_size(16)));
#endif
enum { UNROLL = 8, PARTS = 8, PASSES = 16, TRIALS = 20, AHEAD = 4096 };

static volatile unsigned sink;

static void read_part(const vector *part, size_t count, int prefetch) {
    vector sums[UNROLL] = {0};
    for (size_t n = 0; n < count; n += UNROLL)
        for (int k = 0; k < UNROLL; k++) {
            if (prefetch) __builtin_prefetch((const char *)(part + n + k) + AHEAD);
            sums[k] += part[n + k];
        }
    for (int k = 1; k < UNROLL; k++) sums[0] += sums[k];
    for (size_t lane = 0; lane < sizeof(vector) / 4; lane += 2) sink = sums[0][lane];
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + 1e-9 * now.tv_nsec;
}

/* The best of reading with and without prefetches, and in one direction or back and forth. */
double read_seconds(const vector *block, size_t bytes) {
    double best = 1e9;
    for (int trial = 0; trial < 4 * TRIALS; trial++) {
        size_t parts = trial & 2 ? PARTS : 1, count = bytes / sizeof(vector) / parts / UNROLL * UNROLL;
        double start = seconds();
        for (int pass = 0; pass < PASSES; pass++)
            for (size_t n = 0; n < parts; n++) read_part(block + count * (pass & 1 ? parts - 1 - n : n), count, trial & 1);
        double taken = (seconds() - start) / PASSES * bytes / (parts * count * sizeof(vector));
        if (count && taken < best) best = taken;
    }
    return best < 1e9 ? best : 0;
}
