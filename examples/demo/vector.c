/* A stand-in for a GPU library. Each function after the first has a bug, on purpose. */
#include <stdlib.h>
#include <unistd.h>

int vector_dot(const int *left, const int *right, int size) {
  int sum = 0;
  for (int i = 0; i < size; i++) sum += left[i] * right[i];
  return sum;
}

/* Wrong when every value is negative. */
int vector_max(const int *values, int size) {
  int most = 0;
  for (int i = 0; i < size; i++)
    if (values[i] > most) most = values[i];
  return most;
}

/* An empty vector has no storage. */
int vector_first(const volatile int *values) { return values[0]; }

/* Waits for a kernel that was never launched. */
void vector_synchronize(void) {
  for (;;) pause();
}

/* Writes one value past its buffer. For three values, malloc's padding hides that. */
int vector_running_total(const int *values, int size) {
  volatile int *totals = malloc(size * sizeof(int));
  totals[0] = 0;
  for (int i = 0; i < size; i++) totals[i + 1] = totals[i] + values[i];
  int last = totals[size];
  free((void *)totals);
  return last;
}
