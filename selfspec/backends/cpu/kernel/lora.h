// An unmerged LoRA adds scaling * up (down x) to a product. Both factors are read where peft keeps them, row by row,
// so a change to them needs no repacking.

// Lane j is the product of `x` and row j of `weights`, [rows][size]. Lanes past `rows` repeat the last.
INLINE float8 dot_eight(const float *weights, i64 rows, const float *x, i64 size) {
    const float *row[8];
    float8 sums[8];
    UNROLLED for (int j = 0; j < 8; j++) row[j] = weights + MIN(j, rows - 1) * size, sums[j] = (float8){0};
    i64 i = 0;
    for (; i + 8 <= size; i += 8) UNROLLED for (int j = 0; j < 8; j++) sums[j] += AT8(x + i) * AT8(row[j] + i);
    float8 total = sum_each(sums);
    for (; i < size; i++) UNROLLED for (int j = 0; j < 8; j++) total[j] += x[i] * row[j][i];
    return total;
}

// The numbers that a row has between the factors of all of the matrix's LoRAs. Each takes whole vectors.
INLINE i64 lora_width(const Matrix *m) {
    i64 width = 0;
    for (i64 n = 0; n < m->lora_count; n++) width += CEILING(m->loras[n].rank, 8) * 8;
    return width;
}

// Writes numbers first..first+7 of each row of `between`, [row][lora_width].
static void lora_down(float *between, const Matrix *m, i64 first, const float *x, i64 rows, i64 stride) {
    const Lora *lora = m->loras;
    const i64 width = lora_width(m);
    for (between += first; first >= lora->rank; lora++) first -= CEILING(lora->rank, 8) * 8;
    const float *weights = lora->down + first * m->inputs;
    for (i64 r = 0; r < rows; r++)
        AT8(between + r * width) = dot_eight(weights, lora->rank - first, x + r * stride, m->inputs) * lora->scaling;
}

// Adds to one row of a panel, which holds `count` outputs from number `column` on.
static void lora_up(float *out, const Matrix *m, i64 column, i64 count, const float *between) {
    for (const Lora *lora = m->loras; lora < m->loras + m->lora_count; between += CEILING(lora->rank, 8) * 8, lora++)
        for (i64 i = 0; i < count; i += 8)
            AT8(out + i) += dot_eight(lora->up + (column + i) * lora->rank, count - i, between, lora->rank);
}

INLINE void prefetch_lora(const Matrix *m, i64 column) {
    for (const Lora *lora = m->loras; lora < m->loras + m->lora_count; lora++)
        prefetch((const char *)(lora->up + column * lora->rank), PANEL * lora->rank * sizeof(float));
}
