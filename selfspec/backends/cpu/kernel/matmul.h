// Whole matmuls: puts the input in the form that the arithmetic takes, and shares the panels among the threads.
#define SLAB_BYTES (1 << 20)  // so much of the input stays in the second-level cache
#define SLAB_ROWS 256         // enough to repay reading the weights, or unpacking them
#define MANY_ROWS 16          // fewer would not repay rounding the weights
#define MASKED_ROWS 64        // fewer would not repay masking 12-bit weights once for all tiles
#define EXPANDED_ROWS 32      // the same for expanding quantised weights
#define PIECES_A_THREAD 4     // so that a fast core can take over from a slow one
#define MOST_MATMULS 4

typedef struct {
    float *y;
    i64 stride;  // between its rows
    const Matrix *m;
} Matmul;

typedef enum { FLOATS, QUADS, MASKED_QUADS, GROUPS, ROUNDED_INTEGERS, AMX } Arithmetic;

// Some rows of an input, and the matmuls of one format that read them.
typedef struct {
    Matmul matmuls[MOST_MATMULS];
    i64 count, rows, inputs, stride, tiles;
    i64 width, bands;  // a piece of work is `width` panels, for one of so many bands of tiles
    const float *x;
    Arithmetic arithmetic;
    int format;  // of the panels that the arithmetic reads: a 12-bit one may be unpacked first
    int parts;   // of an input under AMX
    Form groups; // for quantised weights
    char *form;  // the input as the arithmetic takes it
    float *units, *between[MOST_MATMULS];  // for rounded.h and lora.h
    char *scratch;
    i64 scratch_bytes;  // of each thread
} Slab;

static void choose_arithmetic(Slab *slab, const Matrix *m, i64 rows, int precision) {
    if (rows < MANY_ROWS && precision != UNROUNDED) precision = IN_ORDER;
    slab->format = m->format, slab->parts = precision == ROUNDED ? 1 : 3;
    if (m->format == TWELVE && precision == ROUNDED) slab->format = m->inputs % 32 == 0 && request_amx() ? PAIRED : BFLOAT16;
    const int masks_once = rows >= MASKED_ROWS && TILE_ROWS <= FEW_ROWS;  // a taller tile repays its own masking
    const int expands = rows >= EXPANDED_ROWS && can_expand(group_bits(m->format));
    slab->groups = precision == UNROUNDED ? WITH_FLOATS : expands ? EXPANDED : STORED;
    if (is_grouped(m)) slab->arithmetic = GROUPS;
    else if (slab->format == TWELVE) slab->arithmetic = masks_once ? MASKED_QUADS : QUADS;
    else if (slab->format == PAIRED) slab->arithmetic = AMX;
    else slab->arithmetic = precision == ROUNDED && can_round() && m->inputs % 16 == 0 ? ROUNDED_INTEGERS : FLOATS;
}

// Tiles share the rows evenly, except that AMX fills its registers.
INLINE i64 tile_start(const Slab *slab, i64 tile) {
    return slab->arithmetic == AMX ? MIN(slab->rows, tile * PAIRED_ROWS) : slab->rows * tile / slab->tiles;
}

INLINE int bits_of_inputs(const Slab *slab) { return input_bits(group_bits(slab->format), slab->groups); }

// Of one row in the slab's form.
INLINE i64 row_bytes(const Slab *slab) {
    if (slab->arithmetic == GROUPS) return CEILING(slab->inputs, SUPERGROUP) * inputs_bytes(bits_of_inputs(slab));
    if (slab->arithmetic == AMX) return 2 * slab->parts * slab->inputs;
    return CEILING(slab->inputs, RUN) * RUN * (slab->arithmetic == ROUNDED_INTEGERS ? 2 : 4);
}

static void prepare_row(const void *job, i64 row, int thread) {
    const Slab *slab = job;
    const i64 tile = ((row + 1) * slab->tiles - 1) / slab->rows, inputs = slab->inputs;
    const i64 first = tile_start(slab, tile), height = tile_start(slab, tile + 1) - first;
    const float *x = slab->x + row * slab->stride;
    char *form = slab->form + first * row_bytes(slab);
    if (slab->arithmetic == GROUPS) prepare_groups(form + (row - first) * inputs_bytes(bits_of_inputs(slab)), height, x, inputs, bits_of_inputs(slab));
    else if (slab->arithmetic == QUADS) scale_row((float4 *)form + (row - first), height, x, inputs);
    else if (slab->arithmetic == MASKED_QUADS) scale_row((float4 *)(form + (row - first) * inputs * sizeof(float)), 1, x, inputs);
    else if (slab->arithmetic == AMX) split_row(slab->form, row, slab->rows, x, inputs, slab->parts);
    else if (slab->arithmetic == ROUNDED_INTEGERS) slab->units[row] = round_row(form + 32 * (row - first), height, x, inputs);
    else if (height > FEW_ROWS) interleave_row((float *)form + RUN * (row - first), height, x, inputs);
    else memcpy((float *)form + (row - first) * inputs, x, inputs * sizeof(float));
}

static void prepare_lora(const void *job, i64 piece, int thread) {
    const Slab *slab = job;
    i64 n = 0, first = 8 * piece;
    for (; first >= lora_width(slab->matmuls[n].m); n++) first -= lora_width(slab->matmuls[n].m);
    lora_down(slab->between[n], slab->matmuls[n].m, first, slab->x, slab->rows, slab->stride);
}

// Completes one row of a panel, and gives it to the matmul. Only TWELVE reads `scaled`, the row's input, whose quads lie `step` apart.
INLINE void write_row(const Slab *slab, i64 n, i64 panel, i64 row, const float *sums, const float4 *scaled, i64 step) {
    const Matmul *matmul = slab->matmuls + n;
    const Matrix *m = matmul->m;
    const i64 column = panel * PANEL, count = MIN(PANEL, m->outputs - column);
    float values[PANEL], *y = matmul->y + row * matmul->stride + column;
    if (slab->format == BFLOAT16 || slab->format >= TWELVE) {
        for (int i = 0; i < LANES; i++) values[2 * i] = sums[i], values[2 * i + 1] = sums[LANES + i];
    } else {
        memcpy(values, sums, sizeof(values));
    }
    if (slab->format == TWELVE) {
        for (int i = 0; i < PANEL; i += LANES) AT(values + i) *= AT(m->scales + column + i);
        correct(values, m, panel, scaled, step);
    }
    if (m->bias)
        for (i64 i = 0; i < count; i++) values[i] += m->bias[column + i];
    if (m->lora_count) lora_up(values, m, column, count, slab->between[n] + row * lora_width(m));
    if (count == PANEL) memcpy(y, values, sizeof(values));  // a constant size is inlined
    else memcpy(y, values, count * sizeof(float));
}

// What `write_row` reads has left the caches since the last pass.
INLINE void prefetch_rest(const Matrix *m, i64 panel) {
    if (m->scales) prefetch((const char *)(m->scales + panel * PANEL), PANEL * sizeof(float));
    if (m->format == TWELVE) prefetch((const char *)(m->corrections + m->starts[panel]), 2 * 64);
    prefetch_lora(m, panel * PANEL);
}

// Many rows of output do not fit the caches, and their stores would wait for memory.
INLINE void prefetch_outputs(const Matmul *matmul, i64 panel, i64 first, i64 rows) {
    for (i64 row = first; row < first + rows; row++)
        prefetch((const char *)(matmul->y + row * matmul->stride + panel * PANEL), PANEL * sizeof(float));
}

INLINE i64 count_panels(const Matrix *m) { return m->chosen ? m->chosen_count : CEILING(m->outputs, PANEL); }

// Two streams read memory faster than one, so a strip that is two panels wide takes one from each half of the matrix.
INLINE i64 count_strips(const Slab *slab, i64 n) { return CEILING(count_panels(slab->matmuls[n].m), slab->width); }

// Of the copy of a panel that many rows read, if they read one.
static i64 unpacked_bytes(const Slab *slab, const Matrix *m) {
    if (slab->arithmetic == GROUPS)
        return slab->groups == EXPANDED ? CEILING(m->inputs, SUPERGROUP) * expanded_bytes(group_bits(m->format)) : 0;
    return slab->format != m->format || slab->arithmetic == MASKED_QUADS ? m->inputs * sizeof(halves) : 0;
}

static void unpack_panel(char *out, const Slab *slab, const Matrix *m, i64 panel) {
    if (m->format == INT4) expand_panel(out, panel_at(m, panel), m->inputs, 4);
    else if (m->format == INT8) expand_panel(out, panel_at(m, panel), m->inputs, 8);
    else if (slab->arithmetic == MASKED_QUADS) mask_twelve((halves *)out, m, panel);
    else unpack_twelve((halves *)out, m, panel, slab->format);
}

static void multiply_strip(const Slab *slab, i64 n, i64 strip, i64 band, char *scratch) {
    const Matrix *m = slab->matmuls[n].m;
    const i64 bytes = panel_bytes(m), unpacked = unpacked_bytes(slab, m);
    const i64 first_tile = slab->tiles * band / slab->bands, tiles = slab->tiles * (band + 1) / slab->bands - first_tile;
    i64 index[2] = {strip, strip + count_strips(slab, n)};
    Tile tile;
    tile.panels = index[1] < count_panels(m) ? 2 : 1, tile.inputs = m->inputs;
    for (int p = 0; m->chosen && p < tile.panels; p++) index[p] = m->chosen[index[p]];
    tile.pace = CEILING(bytes, tiles * m->inputs);
    for (int p = 0; p < 2; p++) tile.panel[p] = panel_at(m, index[p]);
    for (int p = 0; p < tile.panels; p++) prefetch_rest(m, index[p]);
    for (int p = 0; unpacked && p < tile.panels; p++, scratch += unpacked) unpack_panel(scratch, slab, m, index[p]), tile.panel[p] = scratch;
    const int is_masked = slab->arithmetic == MASKED_QUADS;
    const i64 distance = slab->rows > 3 && !is_grouped(m) ? 4 * AHEAD : AHEAD;  // a tenth faster at 8 rows
    Rounded rounded = {(words *)scratch};
    if (slab->arithmetic == ROUNDED_INTEGERS) round_panels(&rounded, &tile, slab->format);
    for (i64 t = 0; t < tiles; t++) {
        const i64 first = tile_start(slab, first_tile + t), rows = tile_start(slab, first_tile + t + 1) - first;
        const void *x = slab->form + first * row_bytes(slab);
        // Several tiles share the fetching of the next panel, so that memory is busy while they compute.
        for (int p = 0; p < 2; p++) tile.ahead[p] = panel_at(m, index[p]) + (tiles == 1 ? distance : bytes + bytes * t / tiles);
        for (int p = 0; tiles > 1 && p < tile.panels; p++) prefetch_outputs(slab->matmuls + n, index[p], first, rows);
        if (slab->arithmetic == GROUPS) multiply_groups(&tile, x, rows, group_bits(slab->format), slab->groups);
        else if (slab->arithmetic == QUADS) multiply_twelve(&tile, x, rows);
        else if (slab->arithmetic == AMX) multiply_split(&tile, x, rows, slab->rows, slab->parts);
        else if (slab->arithmetic == ROUNDED_INTEGERS) multiply_rounded(&rounded, &tile, x, slab->units + first, rows);
        else multiply_floats(&tile, x, rows, is_masked ? BFLOAT16 : slab->format);
        const i64 row_step = is_masked ? m->inputs / 4 : 1, quad_step = is_masked ? 1 : rows;
        for (int p = 0; p < tile.panels; p++)
            for (i64 r = 0; r < rows; r++)
                write_row(slab, n, index[p], first + r, tile.out[p][r], (const float4 *)x + r * row_step, quad_step);
    }
}

static void multiply_piece(const void *job, i64 piece, int thread) {
    const Slab *slab = job;
    i64 n = 0, strip = piece / slab->bands;
    for (; strip >= count_strips(slab, n); n++) strip -= count_strips(slab, n);
    if (slab->arithmetic == AMX) shape_registers(slab->rows);
    multiply_strip(slab, n, strip, piece % slab->bands, slab->scratch + thread * slab->scratch_bytes);
    if (slab->arithmetic == AMX) release_registers();
}

// Returns the number of pieces. Smaller ones cost a little more, so they are made only for threads that need them.
static i64 cut_pieces(Slab *slab, i64 threads) {
    const i64 wanted = threads > 1 ? PIECES_A_THREAD * threads : 1;
    i64 panels = 0, strips = 0;
    for (i64 n = 0; n < slab->count; n++) panels += count_panels(slab->matmuls[n].m);
    const int fills_cache = slab->scratch_bytes > SLAB_BYTES / 2;
    slab->width = panels >= 2 * wanted && !fills_cache ? 2 : 1;
    for (i64 n = 0; n < slab->count; n++) strips += count_strips(slab, n);
    slab->bands = MIN(slab->tiles, CEILING(wanted, MAX(strips, 1)));
    return strips * slab->bands;
}

static i64 multiply_slab(Team *team, Slab *slab, int precision) {
    const Matrix *m = slab->matmuls->m;
    choose_arithmetic(slab, m, slab->rows, precision);
    const i64 rows = slab->rows, form_bytes = ALIGNED(CEILING(rows, PAIRED_ROWS) * PAIRED_ROWS * row_bytes(slab));
    slab->tiles = CEILING(rows, slab->arithmetic == AMX ? PAIRED_ROWS : is_grouped(m) ? GROUP_ROWS : TILE_ROWS);
    const i64 rounded_bytes = slab->arithmetic == ROUNDED_INTEGERS ? m->inputs * sizeof(halves) : 0;
    slab->scratch_bytes = ALIGNED(2 * (unpacked_bytes(slab, m) + rounded_bytes));
    i64 lora_widths = 0;
    for (i64 n = 0; n < slab->count; n++) lora_widths += lora_width(slab->matmuls[n].m);
    const i64 scratch_bytes = team->seats * slab->scratch_bytes;
    if (!(slab->form = allocate(form_bytes + scratch_bytes + rows * (1 + lora_widths) * sizeof(float)))) return NO_MEMORY;
    slab->scratch = slab->form + form_bytes, slab->units = (float *)(slab->scratch + scratch_bytes);
    for (i64 n = 0; n < slab->count; n++)
        slab->between[n] = n ? slab->between[n - 1] + rows * lora_width(slab->matmuls[n - 1].m) : slab->units + rows;

    // A tile's rows may lie interleaved, and two threads that wrote them would fight over every cache line.
    // Those for quantised weights have lines of their own, and take more work.
    const int repays_sharing = slab->arithmetic == GROUPS && rows * m->inputs >= 64 * SUPERGROUP;
    if (slab->tiles > 1 || repays_sharing) share(team, prepare_row, slab, rows);
    else
        for (i64 row = 0; row < rows; row++) prepare_row(slab, row, 0);
    if (lora_widths) share(team, prepare_lora, slab, lora_widths / 8);
    share(team, multiply_piece, slab, cut_pieces(slab, team->threads));
    return free(slab->form), DONE;
}

// Wide inputs take fewer rows at a time, where the arithmetic is fast enough to wait for them.
static i64 slab_rows(const Matrix *m, i64 rows, int precision) {
    Slab slab = {.inputs = m->inputs};
    choose_arithmetic(&slab, m, rows, precision);
    if (slab.arithmetic == AMX) return PAIRED_ROWS * CEILING(SLAB_BYTES, PAIRED_ROWS * row_bytes(&slab));
    if ((slab.arithmetic != FLOATS && slab.arithmetic != QUADS) || TILE_ROWS <= FEW_ROWS) return SLAB_ROWS;
    return MIN(SLAB_ROWS, TILE_ROWS * CEILING(2 * SLAB_BYTES, TILE_ROWS * row_bytes(&slab)));
}

// Up to MOST_MATMULS matmuls of one input. Neighbours of the same format share their pieces.
static i64 multiply(Team *team, const float *x, i64 stride, i64 rows, int precision, const Matmul *matmuls, i64 count) {
    for (i64 n = 0; n < count; n++)
        for (i64 r = 0; matmuls[n].m->chosen && r < rows; r++)
            for (float *y = matmuls[n].y + r * matmuls[n].stride, *end = y + matmuls[n].m->outputs; y < end; y++) *y = -INFINITY;
    for (i64 alike; count; matmuls += alike, count -= alike) {
        const Matrix *m = matmuls->m;
        for (alike = 1; alike < count && matmuls[alike].m->format == m->format;) alike++;
        const i64 slabs = CEILING(rows, slab_rows(m, rows, precision));
        for (i64 number = 0; number < slabs; number++) {
            const i64 first = rows * number / slabs;
            Slab slab = {.count = alike, .rows = rows * (number + 1) / slabs - first, .inputs = m->inputs, .stride = stride};
            slab.x = x + first * stride;
            for (i64 n = 0; n < alike; n++) slab.matmuls[n] = matmuls[n], slab.matmuls[n].y += first * matmuls[n].stride;
            if (multiply_slab(team, &slab, precision) != DONE) return NO_MEMORY;
        }
    }
    return DONE;
}

i64 linear(float *y, const float *x, i64 rows, const Matrix *m, i64 threads, i64 precision) {
    return WITH_TEAM(threads, multiply(team, x, m->inputs, rows, precision, &(Matmul){y, m->outputs, m}, 1));
}

i64 panel_width(void) { return PANEL; }
