/* Prints the fp32 GFLOP/s of one core that does nothing but multiply and add: its best in 3 s. */
#include "device/cpu/vector.h"

#include <math.h>

enum { CHAINS = 12, ROUNDS = 1 << 17 }; /* enough chains to hide the latency */

static double gigaflops(void)
{
    volatile vector hidden = splat(0.5f); /* so that the compiler can work nothing out */
    vector sums[CHAINS], half = hidden;
    for (int i = 0; i < CHAINS; i++)
        sums[i] = hidden;
    double began = mu_now();
    for (int round = 0; round < ROUNDS; round++) {
        UNROLLED
        for (int i = 0; i < CHAINS; i++)
            sums[i] = fused(sums[i], half, half);
    }
    for (int i = 0; i < CHAINS; i++)
        hidden = sums[i];
    return 2e-9 * LANES * CHAINS * ROUNDS / (mu_now() - began);
}

int main(void)
{
    double best = 0, end = mu_now() + 3;
    while (mu_now() < end)
        best = fmax(best, gigaflops());
    printf("%.1f\n", best);
    return 0;
}
