// netprobe is the network benchmarks' client. It starts as fast as /bin/true.
//
//   netprobe ADDR PORT connect N     connects N times; prints microseconds for each
//   netprobe ADDR PORT send MS       sends for MS milliseconds; prints Gbit/s
//   netprobe ADDR PORT receive MS    receives likewise
#include <arpa/inet.h>
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static char buffer[256 << 10];

static double seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec + now.tv_nsec / 1e9;
}

static int dial(const char *addr, const char *port) {
  struct sockaddr_in to = {AF_INET, htons(atoi(port)), {inet_addr(addr)}};
  int fd = socket(AF_INET, SOCK_STREAM, 0);
  if (connect(fd, (struct sockaddr *)&to, sizeof to)) err(1, "connect");
  return fd;
}

int main(int argc, char **argv) {
  if (argc != 5) errx(2, "usage: netprobe ADDR PORT connect|send|receive AMOUNT");
  int amount = atoi(argv[4]);
  double start = seconds(), bytes = 0;
  if (!strcmp(argv[3], "connect")) {
    for (int i = 0; i < amount; i++) close(dial(argv[1], argv[2]));
    printf("%f\n", (seconds() - start) * 1e6 / amount);
    return 0;
  }
  int fd = dial(argv[1], argv[2]), sending = !strcmp(argv[3], "send");
  while (seconds() - start < amount / 1e3) {
    ssize_t n = sending ? write(fd, buffer, sizeof buffer) : read(fd, buffer, sizeof buffer);
    if (n <= 0) err(1, "%s", argv[3]);
    bytes += n;
  }
  printf("%f\n", bytes * 8 / 1e9 / (seconds() - start));
  return 0;
}
