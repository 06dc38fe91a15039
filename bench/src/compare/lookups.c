/* Looks NAME up through the C library for SECONDS, and prints the median time of a look-up in microseconds.
 * It fails unless each one gives ADDRESS first. */
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { MOST = 1 << 20 };
static double times[MOST];

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

static int rising(const void *a, const void *b) {
    double left = *(const double *)a, right = *(const double *)b;
    return (left > right) - (left < right);
}

int main(int argc, char **argv) {
    if (argc != 4)
        return 2;
    const struct addrinfo hints = {.ai_socktype = SOCK_STREAM};
    const double end = now() + atof(argv[3]) * 1e6;
    size_t count = 0;
    do {
        struct addrinfo *found;
        char text[64] = "";
        const double start = now();
        const int error = getaddrinfo(argv[1], NULL, &hints, &found);
        times[count++] = now() - start;
        if (!error) {
            getnameinfo(found->ai_addr, found->ai_addrlen, text, sizeof text, NULL, 0, NI_NUMERICHOST);
            freeaddrinfo(found);
        }
        if (strcmp(text, argv[2]) != 0) {
            fprintf(stderr, "%s gave %s\n", argv[1], error ? gai_strerror(error) : text);
            return 1;
        }
    } while (count < MOST && now() < end);
    qsort(times, count, sizeof *times, rising);
    printf("%f\n", times[count / 2]);
    return 0;
}
