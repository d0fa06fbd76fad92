/* Finds the arrays in a bundle's vectors.npz, whose members are stored without compression. */
#ifndef NPZ_H
#define NPZ_H

#include <stdio.h>
#include <string.h>

typedef struct {
    const unsigned char *data; /* not aligned; NULL if there is nothing */
    size_t size;
} span;

static size_t little_endian(const unsigned char *bytes, int count) {
    size_t value = 0;
    while (count--) value = value << 8 | bytes[count];
    return value;
}

/* The elements of a version 1 .npy file. */
static span npy_elements(const unsigned char *file, size_t size) {
    enum { PREAMBLE = 10, HEADER_LENGTH = 8 };
    if (size < PREAMBLE || memcmp(file, "\x93NUMPY\x01", 7)) return (span){0};
    size_t start = PREAMBLE + little_endian(file + HEADER_LENGTH, 2);
    return start > size ? (span){0} : (span){file + start, size - start};
}

/* The elements of the array called `prefix` + `name`. */
static span npz_find(span archive, const char *prefix, const char *name) {
    /* Offsets in a zip member's local header. */
    enum { STORED_SIZE = 18, NAME_LENGTH = 26, EXTRA_LENGTH = 28, NAME = 30 };
    char wanted[1024];
    size_t length = (size_t)snprintf(wanted, sizeof wanted, "%s%s.npy", prefix, name);
    const unsigned char *member = archive.data;
    size_t left = archive.size;
    while (length < sizeof wanted && left >= NAME && !memcmp(member, "PK\3\4", 4)) {
        size_t name_length = little_endian(member + NAME_LENGTH, 2);
        size_t start = NAME + name_length + little_endian(member + EXTRA_LENGTH, 2);
        size_t end = start + little_endian(member + STORED_SIZE, 4);
        if (end > left) break;
        if (name_length == length && !memcmp(member + NAME, wanted, length))
            return npy_elements(member + start, end - start);
        member += end;
        left -= end;
    }
    return (span){0};
}

#endif
