/* Checks a compiled policy on the machine that will run it, against its bundle's recorded steps.
 *
 *     policyport compile BUNDLE -o build
 *     cc -O2 -Ibuild export/c/replay.c build/policy.o -o replay
 *     ./replay BUNDLE/vectors.npz
 *
 * Exit status: 0 if every step matches, 1 if one does not, 2 if the file cannot be used.
 */
#define _POSIX_C_SOURCE 200809L

#include <stdlib.h>
#include <time.h>

#include "npz.h"
#include "policy.h"

#define DECLARE(type, array, port, count) static type array[count];
POLICY_INPUTS(DECLARE)
POLICY_OUTPUTS(DECLARE)
static policy_workspace workspace;

/* Arrays are [steps, batch, ...]. A record is one row of one step. */
static span vectors;
static size_t records, batch;
static double largest_share;

static void unusable(const char *problem, const char *subject) {
    fprintf(stderr, "error: %s %s. Pass the vectors.npz of the bundle that was compiled.\n", problem, subject);
    exit(2);
}

static span read_file(const char *path) {
    FILE *file = fopen(path, "rb");
    long size = file && !fseek(file, 0, SEEK_END) ? ftell(file) : -1;
    unsigned char *data = size > 0 ? malloc((size_t)size) : NULL;
    if (!data || fseek(file, 0, SEEK_SET) || !fread(data, (size_t)size, 1, file)) unusable("cannot read", path);
    fclose(file);
    return (span){data, (size_t)size};
}

/* Copies one of the `count` equal parts of an array. */
static void fetch(void *target, size_t size, const char *prefix, const char *name, size_t part, size_t count) {
    span array = npz_find(vectors, prefix, name);
    if (!array.data || array.size != size * count) unusable("the file does not fit this policy's", name);
    memcpy(target, array.data + part * size, size);
}

static void open_vectors(const char *path) {
    vectors = read_file(path);
    span first = npz_find(vectors, "", "first");
    if (!first.size) unusable("no steps are recorded in", path);
    records = first.size;
    /* The array's header ends with its shape, "(steps, batch)", just before the elements. */
    const unsigned char *shape = first.data;
    while (shape > vectors.data && *shape != '(') shape--;
    while (shape < first.data && *shape != ',') shape++;
    while (++shape < first.data && *shape != ')')
        if (*shape >= '0' && *shape <= '9') batch = 10 * batch + (size_t)(*shape - '0');
    if (!batch || records % batch) unusable("no steps are recorded in", path);
}

static bool matches(const char *port, size_t record, size_t element, double found, double wanted, double bound) {
    double error = found > wanted ? found - wanted : wanted - found;
    if (error <= bound) {
        if (error > largest_share * bound) largest_share = error / bound;
        return true;
    }
    printf("FAILED at step %zu, row %zu: %s[%zu] is %.9g, and should be %.9g within %.3g\n", record / batch,
           record % batch, port, element, found, wanted, bound);
    return false;
}

/* Floats have a bound for each step, and integers must be equal. */
#define COMPARE(type, array, port, count)                                                                 \
    {                                                                                                     \
        static type wanted[count];                                                                        \
        static float bound[count];                                                                        \
        fetch(wanted, sizeof wanted, "", port, record, records);                                          \
        if (_Generic(wanted[0], float: true, default: false))                                             \
            fetch(bound, sizeof bound, "bound.", port, record / batch, records / batch);                  \
        for (size_t n = 0; n < count; n++)                                                                \
            if (!matches(port, record, n, (double)array[n], (double)wanted[n], bound[n])) return false;   \
    }
#define LOAD(type, array, port, count) fetch(array, sizeof array, "", port, record, records);
#define PASS(type, array, port, count) , array

static int step(void) { return policy_step(&workspace POLICY_INPUTS(PASS) POLICY_OUTPUTS(PASS)); }

static bool replay(size_t record) {
    POLICY_INPUTS(LOAD)
    int status = step();
    if (status != POLICY_OK) {
        printf("FAILED at step %zu, row %zu: the step returned %d\n", record / batch, record % batch, status);
        return false;
    }
#ifdef POLICY_SCORE_COUNT
    COMPARE(float, workspace.scores, "scores", POLICY_SCORE_COUNT)
#endif
    POLICY_OUTPUTS(COMPARE)
    return true;
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static double microseconds_per_step(void) {
    for (long calls = 1;; calls *= 2) {
        double start = seconds();
        for (long n = 0; n < calls; n++) step();
        double taken = seconds() - start;
        if (taken > 0.02) return 1e6 * taken / (double)calls;
    }
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fprintf(stderr, "usage: %s BUNDLE/vectors.npz\n", argv[0]);
        return 2;
    }
    open_vectors(argv[1]);
    size_t checked = 0;
    for (size_t record = 0; record < records; record++) {
        unsigned char excused; /* The reference itself is unsure here, at a near-tie or an overflow. */
        fetch(&excused, 1, "", "excused", record, records);
        if (!excused && !replay(record)) return 1;
        checked += !excused;
    }
    if (!checked) unusable("no step can be judged in", argv[1]);
    printf("passed: %zu steps, using at most %.0f%% of a bound; %.3f us a step\n", checked, 100 * largest_share,
           microseconds_per_step());
    return 0;
}
