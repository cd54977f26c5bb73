// Prints how many pieces of work a layer of SmolLM2-360M is cut into, for so many rows and threads.
#include <stdio.h>

#include "kernel.c"

static i64 matmul_pieces(i64 rows, i64 threads, const i64 *outputs, i64 count) {
    Matrix matrices[MOST_MATMULS];
    Slab slab = {.count = count, .rows = rows, .tiles = CEILING(rows, TILE_ROWS)};
    for (i64 n = 0; n < count; n++) matrices[n] = (Matrix){.outputs = outputs[n]}, slab.matmuls[n].m = matrices + n;
    return cut_pieces(&slab, threads);
}

static i64 attention_pieces(i64 rows, i64 threads) {
    const Sequence sequence = {.length = 20, .nodes = rows};
    Run run = {.pass = &(Pass){&sequence, 1}, .tokens = &(Token){&sequence}, .count = rows};
    return list_tiles(&(Attending){&run, &(Attention){.heads = 15, .key_heads = 5}}, threads);
}

int main(int count, char **arguments) {
    const i64 rows = atoi(arguments[1]), threads = atoi(arguments[2]);
    printf("%d ", (int)matmul_pieces(rows, threads, (i64[]){960, 320, 320}, 3));
    printf("%d ", (int)matmul_pieces(rows, threads, (i64[]){960}, 1));
    printf("%d\n", (int)attention_pieces(rows, threads));
    return 0;
}
