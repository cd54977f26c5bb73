// A whole product: shares the panels among the threads, and gives each tile to the arithmetic that suits it.
#define SLAB_BYTES (1 << 20)  // so much of the input stays in the second-level cache
#define SLAB_ROWS 192         // enough to repay reading the weights, or rounding them

enum { ASSIGN, ADD, GATE };

// One row of a panel in output order, with its bias.
INLINE void finish(float *restrict out, const float *restrict sums, const Matrix *m, i64 column, i64 count) {
    if (m->format == BFLOAT16) {
        for (int i = 0; i < LANES; i++) out[2 * i] = sums[i], out[2 * i + 1] = sums[LANES + i];
    } else {
        memcpy(out, sums, PANEL * sizeof(float));
    }
    if (m->scales)
        for (i64 i = 0; i < count; i++) out[i] *= m->scales[column + i];
    if (m->bias)
        for (i64 i = 0; i < count; i++) out[i] += m->bias[column + i];
}

INLINE void write_row(float *y, const Tile *tile, i64 row, const Matrix *matrix[2], const i64 index[2], int mode) {
    float values[2][PANEL];
    i64 width[2];
    for (int p = 0; p < tile->panels; p++) {
        width[p] = MIN(PANEL, matrix[0]->outputs - index[p] * PANEL);
        finish(values[p], tile->out[p][row], matrix[p], index[p] * PANEL, width[p]);
    }
    if (mode == GATE)
        for (int i = 0; i < PANEL; i += LANES) AT(values[0] + i) *= AT(values[1] + i) / (1 + exp_each(-AT(values[0] + i)));
    for (int p = 0; p < (mode == GATE ? 1 : tile->panels); p++) {
        float *out = y + index[p] * PANEL;
        i64 i = 0;
        for (; i + LANES <= width[p]; i += LANES) {
            if (mode == ADD) AT(out + i) += AT(values[p] + i);
            else AT(out + i) = AT(values[p] + i);
        }
        for (; i < width[p]; i++) out[i] = mode == ADD ? out[i] + values[p][i] : values[p][i];
    }
}

static int multiply_slab(float *y, const float *x, i64 rows, const Matrix *m, const Matrix *up, int mode, int may_round) {
    const i64 panels = CEILING(m->outputs, PANEL), thread = omp_get_thread_num(), threads = omp_get_num_threads();
    const i64 start = panels * thread / threads, count = panels * (thread + 1) / threads - start;
    if (!count) return 1;

    // The input, in the one form that the arithmetic takes.
    const int paired = m->format == PAIRED;
    const Split split = paired ? split_rows(x, rows, m->inputs, may_round ? 1 : 3) : (Split){0};
    Rounded rounded = may_round && !paired && !m->scales ? round_rows(x, rows, m->inputs) : (Rounded){0};
    const int interleaves = !paired && !rounded.x && MIN(rows, TILE_ROWS) > FEW_ROWS;
    float *interleaved = interleaves ? interleave_rows(x, rows, m->inputs) : NULL;
    if ((paired && !split.x) || (interleaves && !interleaved)) return 0;

    // Two streams read memory faster than one: the gate and up matrices, or the two halves of this thread's panels.
    const i64 jobs = mode == GATE ? count : CEILING(count, 2), tiles = CEILING(rows, paired ? PAIRED_ROWS : TILE_ROWS);
    const i64 bytes = m->inputs * step_bytes(m->format);
    const Matrix *matrix[2] = {m, mode == GATE ? up : m};
    for (i64 job = 0; job < jobs; job++) {
        const i64 index[2] = {start + job, start + job + (mode == GATE ? 0 : jobs)};
        Tile tile;
        tile.panels = index[1] < start + count ? 2 : 1;
        tile.inputs = m->inputs, tile.pace = step_bytes(m->format) / tiles;
        for (int p = 0; p < 2; p++) tile.panel[p] = matrix[p]->panels + index[p] * bytes;
        if (rounded.x) round_panels(&rounded, &tile, m->format);
        for (i64 t = 0, first = 0, end; t < tiles; t++, first = end) {
            end = paired ? MIN(rows, first + PAIRED_ROWS) : tile_start(t + 1, rows);
            // Several tiles share the fetching of the next panel, so that memory is busy while they compute.
            tile.ahead = tiles == 1 ? AHEAD : bytes + bytes * t / tiles;
            if (paired) multiply_split(&split, &tile, first, end - first);
            else if (rounded.x) multiply_rounded(&rounded, &tile, first, end - first);
            else multiply_tile(&tile, x, interleaved, first, end - first, m->format);
            for (i64 r = first; r < end; r++) write_row(y + r * m->outputs, &tile, r - first, matrix, index, mode);
        }
    }
    free(split.x), free(rounded.weights), free(interleaved);
    return 1;
}

// Where every thread copies the slab, wide inputs take fewer rows.
static i64 slab_rows(const Matrix *m, int may_round) {
    if (m->format == PAIRED) return PAIRED_ROWS * CEILING(SLAB_BYTES, PAIRED_ROWS * m->inputs * (may_round ? 2 : 6));
    if (may_round || TILE_ROWS <= FEW_ROWS) return SLAB_ROWS;
    return MIN(SLAB_ROWS, TILE_ROWS * CEILING(2 * SLAB_BYTES, TILE_ROWS * m->inputs * 4));
}

// ASSIGN: y = m x.  ADD: y += m x.  GATE: y = silu(m x) * (up x).  Every thread of the team calls it; none waits.
// Returns 0 if memory ran out.
static int multiply(float *y, const float *x, i64 rows, const Matrix *m, const Matrix *up, int mode, int may_round) {
    may_round = may_round && rows >= ROUNDED_ROWS;
    int done = 1;
    const i64 slab = slab_rows(m, may_round);
    for (i64 first = 0; first < rows; first += slab)
        done &= multiply_slab(y + first * m->outputs, x + first * m->inputs, MIN(slab, rows - first), m, up, mode, may_round);
    return done;
}
