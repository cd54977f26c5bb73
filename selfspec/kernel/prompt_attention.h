// Attention for plain text of many tokens. Each lane holds one query, so both halves are matrix products.
#define PROMPT_TOKENS 16         // fewer would leave lanes empty
#define AT_ONCE (REGISTERS / 4)  // keys, or features of the values, whose sums stay in registers
#define PROMPT_BLOCK 64          // keys between two rescalings of the softmax

typedef floats Queries[2];  // one number for each of PANEL queries

// out[r] += the sum over k of panel[k] * x[r * row_step + k * step]. Rows past `rows` repeat the last.
INLINE void add_outer_products(Queries *out, const Queries *panel, const float *x, i64 rows, i64 row_step, i64 count,
                               i64 step) {
    Queries sums[AT_ONCE];
    UNROLLED for (int r = 0; r < AT_ONCE; r++) sums[r][0] = out[r][0], sums[r][1] = out[r][1];
    for (i64 k = 0; k < count; k++, x += step)
        UNROLLED for (int r = 0; r < AT_ONCE; r++) {
            const float number = x[MIN(r, rows - 1) * row_step];
            sums[r][0] += panel[k][0] * number, sums[r][1] += panel[k][1] * number;
            PIN(sums[r][0], sums[r][1]);
        }
    UNROLLED for (int r = 0; r < AT_ONCE; r++) out[r][0] = sums[r][0], out[r][1] = sums[r][1];
}

// Takes what `attend` takes, for up to PANEL queries that have no ancestors.
static void attend_prompt(const Query *queries, int count, const float *keys, const float *values, i64 size) {
    Queries asked[size] __attribute__((aligned(64))), mixed[size] __attribute__((aligned(64)));
    Queries scores[PROMPT_BLOCK] __attribute__((aligned(64))), tops = {splat(-1e30f), splat(-1e30f)}, totals = {0};
    integers starts[2], ends[2];
    i64 start = INT64_MAX, end = 0;
    for (int n = 0; n < PANEL; n++) {
        const Query *q = queries + MIN(n, count - 1);
        starts[n / LANES][n % LANES] = q->visible->start, ends[n / LANES][n % LANES] = q->visible->end;
        start = MIN(start, q->visible->start), end = MAX(end, q->visible->end);
        for (i64 i = 0; i < size; i++) ((float *)asked[i])[n] = q->query[i];
    }
    memset(mixed, 0, sizeof(mixed));
    for (i64 block = start; block < end; block += PROMPT_BLOCK) {
        const int length = MIN(PROMPT_BLOCK, end - block);
        memset(scores, 0, sizeof(scores));
        for (int k = 0; k < length; k += AT_ONCE)
            add_outer_products(scores + k, asked, keys + (block + k) * size, length - k, size, size, 1);
        for (int h = 0; h < 2; h++) {
            floats top = tops[h], total = {0};
            for (int k = 0, position = block; k < length; k++, position++) {
                scores[k][h] = choose((position >= starts[h]) & (position < ends[h]), scores[k][h], splat(-1e30f));
                top = max_each(top, scores[k][h]);
            }
            // What a query gathers before it sees its first key fades to nothing here, once it does.
            const floats fade = exp_each(tops[h] - top);
            for (int k = 0; k < length; k++) total += scores[k][h] = exp_each(scores[k][h] - top);
            for (i64 i = 0; i < size; i++) mixed[i][h] *= fade;
            tops[h] = top, totals[h] = totals[h] * fade + total;
        }
        for (i64 i = 0; i < size; i += AT_ONCE)
            add_outer_products(mixed + i, scores, values + block * size + i, AT_ONCE, 1, length, size);
    }
    for (i64 i = 0; i < size; i++) mixed[i][0] /= totals[0], mixed[i][1] /= totals[1];
    for (int n = 0; n < count; n++)
        for (i64 i = 0; i < size; i++) queries[n].out[i] = ((float *)mixed[i])[n];
}
