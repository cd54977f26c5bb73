// Attention over a tree, reading grouped keys in place.
// A query meets its keys in order of position, so a token gets the same bits in a tree as alone.
#define QUERY_TILE 24  // queries that share one walk over a head's keys
#define KEY_BLOCK 32   // keys that stay in the first-level cache while the queries take turns

typedef struct {
    i64 start, prefix, end;  // it sees positions start..end-1; below `prefix`, a position is its own slot
    const i64 *ancestors;    // the slots of positions prefix..end-1
} Visible;

typedef struct {
    const float *query;
    float *out, *scores;  // scores[p] belongs to position p
    const Visible *visible;
} Query;

INLINE i64 slot_of(const Visible *s, i64 position) {
    return position < s->prefix ? position : s->ancestors[position - s->prefix];
}

// Scores positions first..first+7. Those that are not visible get the score of one that is.
INLINE void score_eight(const Query *q, const float *keys, i64 first, i64 size, int all_in_prefix) {
    const Visible *s = q->visible;
    const float *key[8];
    float8 sums[8];
    UNROLLED for (int j = 0; j < 8; j++) {
        key[j] = keys + size * (all_in_prefix ? first + j : slot_of(s, MAX(s->start, MIN(first + j, s->end - 1))));
        sums[j] = (float8){0};
    }
    for (i64 i = 0; i < size; i += 8) {
        float8 part = AT8(q->query + i);
        UNROLLED for (int j = 0; j < 8; j++) sums[j] += part * AT8(key[j] + i);
    }
    AT8(q->scores + first) = sum_each(sums);
}

static void softmax(float *scores, i64 start, i64 end) {
    const i64 first = start - start % LANES;
    for (i64 p = first; p < start; p++) scores[p] = -1e30f;
    for (i64 p = end; p % LANES; p++) scores[p] = -1e30f;
    floats tops = splat(-1e30f), totals = {0};
    for (i64 p = first; p < end; p += LANES) tops = max_each(tops, AT(scores + p));
    const float top = largest(tops);
    for (i64 p = first; p < end; p += LANES) totals += AT(scores + p) = exp_each(AT(scores + p) - top);
    const float scale = 1 / sum(totals);
    for (i64 p = first; p < end; p += LANES) AT(scores + p) *= scale;
}

// Adds the weighted values of positions first..end-1 to `vectors` vectors of the output, from `offset` on.
INLINE void mix(const Query *q, const float *values, i64 first, i64 end, i64 size, i64 offset, int vectors) {
    float8 sums[8];
    UNROLLED for (int i = 0; i < vectors; i++) sums[i] = AT8(q->out + offset + 8 * i);
    const i64 plain = MIN(end, q->visible->prefix);
    i64 p = first;
    for (; p < plain; p++)
        UNROLLED for (int i = 0; i < vectors; i++) sums[i] += q->scores[p] * AT8(values + p * size + offset + 8 * i);
    for (; p < end; p++) {
        const float *value = values + slot_of(q->visible, p) * size + offset;
        UNROLLED for (int i = 0; i < vectors; i++) sums[i] += q->scores[p] * AT8(value + 8 * i);
    }
    UNROLLED for (int i = 0; i < vectors; i++) AT8(q->out + offset + 8 * i) = sums[i];
}

// Each query fetches its share of the next block, which spreads the memory traffic over the arithmetic.
INLINE void fetch_share(const float *block, i64 size, int query, int queries) {
    const i64 lines = KEY_BLOCK * size / 16, share = (lines + queries - 1) / queries;
    for (i64 i = query * share; i < MIN(lines, (query + 1) * share); i++)
        __builtin_prefetch(block + 16 * i, 0, 2);
}

INLINE void attend_sized(const Query *queries, int count, const float *keys, const float *values, i64 size) {
    i64 start = INT64_MAX, end = 0;
    for (int n = 0; n < count; n++) start = MIN(start, queries[n].visible->start), end = MAX(end, queries[n].visible->end);
    start -= start % KEY_BLOCK;
    for (i64 block = start; block < end; block += KEY_BLOCK)
        for (int n = 0; n < count; n++) {
            const Visible *s = queries[n].visible;
            fetch_share(block + KEY_BLOCK < end ? keys + (block + KEY_BLOCK) * size : values + start * size, size, n, count);
            for (i64 p = MAX(block, s->start & ~7); p < MIN(block + KEY_BLOCK, s->end); p += 8) {
                if (p >= s->start && p + 8 <= s->prefix) score_eight(queries + n, keys, p, size, 1);
                else score_eight(queries + n, keys, p, size, 0);
            }
        }
    for (int n = 0; n < count; n++) {
        softmax(queries[n].scores, queries[n].visible->start, queries[n].visible->end);
        memset(queries[n].out, 0, size * sizeof(float));
    }
    for (i64 block = start; block < end; block += KEY_BLOCK)
        for (int n = 0; n < count; n++) {
            const i64 first = MAX(block, queries[n].visible->start), last = MIN(block + KEY_BLOCK, queries[n].visible->end);
            if (block + KEY_BLOCK < end) fetch_share(values + (block + KEY_BLOCK) * size, size, n, count);
            i64 offset = 0;
            for (; offset + 64 <= size; offset += 64) mix(queries + n, values, first, last, size, offset, 8);
            for (; offset < size; offset += 8) mix(queries + n, values, first, last, size, offset, 1);
        }
}

// Queries come scaled, and share one head of keys and values: [slot][size].
static void attend(const Query *queries, int count, const float *keys, const float *values, i64 size) {
    if (size == 64) attend_sized(queries, count, keys, values, 64);
    else if (size == 128) attend_sized(queries, count, keys, values, 128);
    else attend_sized(queries, count, keys, values, size);
}
