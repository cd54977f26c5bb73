// Attention over a tree or a text. It reads grouped keys in place, once for all the queries that share them.
//
// A token has the same bits in any tree, on any number of threads, since nothing that it sums depends on the pass.
// A score is summed in the order of the features, and the values in the order of the positions. Softmax is taken over
// each SPAN of positions, and the spans are merged in order, so that threads can share a long context.
#define QUERY_TILE 48         // queries that share one walk over a head's keys
#define QUERY_ROWS 6          // queries whose sums stay in registers...
#define WIDE (REGISTERS / 8)  // ...with so many vectors each
#define KEY_BLOCK (WIDE * LANES)
#define BLOCKS (SPAN / BLOCK)

typedef struct {
    i64 token, first, count;  // the sequence's first token in the pass, and these queries among its own, token by token
    i64 head, first_span, end_span;
    i64 view_spans;  // so many of the first spans stand for those of the view
    int notes_masses;
} Queries;

typedef struct {
    const Run *run;
    const Attention *shape;
    Queries *tiles;
    i64 count;
    i64 longest, spans, score_stride;  // the most queries of a tile and spans of a sequence
    float *partials;                   // [tile][span][query][partial], if each span is a piece of work
    float *scratch;
    i64 scratch_size;  // of each thread
} Attending;

// What a query has gathered: its weighted values, its largest score, the sum of its weights, and each block's share.
INLINE i64 partial_size(const Attention *shape) { return CEILING(shape->value_size + 2 + BLOCKS, 16) * 16; }

INLINE i64 group_size(const Attention *shape) { return shape->heads / shape->key_heads; }

INLINE i64 key_head_of(const Attention *shape, const Queries *tile) { return shape->borrowed ? shape->borrowed[tile->head] : tile->head; }

INLINE i64 first_seen(const Attention *shape, const Token *token) {
    const i64 first = MAX(shape->borrowed ? 0 : token->sequence->first, shape->view < 0 ? 0 : token->sequence->recent);
    const i64 window_end = shape->sight >= BLOCK_SO_FAR ? token->sequence->length : token->position + 1;
    const i64 start = MAX(first, shape->window ? window_end - shape->window : 0);
    return MIN(start, token->position);
}

// Memory that the arithmetic fetches as it goes, a few lines at each step.
typedef struct {
    const char *next, *end;
    i64 lines;
} Ahead;

INLINE void fetch_ahead(Ahead *ahead) {
    for (i64 n = 0; n < ahead->lines && ahead->next < ahead->end; n++, ahead->next += 64) __builtin_prefetch(ahead->next, 0, 2);
}

// out[r] += the sum over k of x[r][k] * panel[k], in the order of k.
typedef struct {
    float *out;
    const float *x, *panel;
    i64 out_stride, x_stride, panel_stride, count;
    int starts_at_zero;
} Block;

INLINE void accumulate_as(const Block *block, Ahead *fetching, int rows, int vectors) {
    if (rows > QUERY_ROWS) return;
    const Block b = *block;
    Ahead ahead = *fetching;
    floats sums[QUERY_ROWS][WIDE];
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = vector_at(b.out + r * b.out_stride + v * LANES, !b.starts_at_zero, (floats){0});
    for (i64 k = 0; k < b.count; k++) {
        floats w[WIDE];
        UNROLLED for (int v = 0; v < vectors; v++) w[v] = AT(b.panel + k * b.panel_stride + v * LANES);
        fetch_ahead(&ahead);
        UNROLLED for (int r = 0; r < rows; r++) {
            const floats x = splat(b.x[r * b.x_stride + k]);
            UNROLLED for (int v = 0; v < vectors; v++) ADD_PRODUCT(sums[r][v], w[v], x);
        }
    }
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++) AT(b.out + r * b.out_stride + v * LANES) = sums[r][v];
    fetching->next = ahead.next;
}

// For `width` columns of the panel.
static void accumulate(Block b, Ahead *ahead, int rows, i64 width) {
    for (i64 step; width >= LANES; width -= step, b.out += step, b.panel += step) {
        step = width >= KEY_BLOCK ? KEY_BLOCK : LANES;
#define CALL(n) step == LANES ? accumulate_as(&b, ahead, n, 1) : accumulate_as(&b, ahead, n, WIDE)
        FOR_CONSTANT(rows)
#undef CALL
    }
    for (int r = 0; width && r < rows; r++)
        for (i64 i = 0; i < width; i++)
            for (i64 k = 0; k < b.count; k++)
                b.out[r * b.out_stride + i] = fmaf(b.x[r * b.x_stride + k], b.panel[k * b.panel_stride + i], b.out[r * b.out_stride + i]);
}

// LANES keys into columns of [feature][KEY_BLOCK]. Those past `count` repeat the last.
INLINE void transpose_keys(float *out, const float *keys, i64 count, i64 size) {
    i64 i = 0;
    for (; i + LANES <= size; i += LANES) {
        floats v[LANES];
        UNROLLED for (int n = 0; n < LANES; n++) v[n] = AT(keys + MIN(n, count - 1) * size + i);
        transpose(v);
        UNROLLED for (int n = 0; n < LANES; n++) AT(out + (i + n) * KEY_BLOCK) = v[n];
    }
    for (; i < size; i++)
        for (int n = 0; n < LANES; n++) out[i * KEY_BLOCK + n] = keys[MIN(n, count - 1) * size + i];
}

// Queries split evenly into runs that fit the registers. Run n starts here.
INLINE i64 run_start(i64 queries, i64 n) { return queries * n / CEILING(queries, QUERY_ROWS); }

// A thread's work on one span for one tile.
typedef struct {
    const Attention *shape;
    const float *keys, *values;  // of the span's first slot
    const float *view;           // if not null, the span is made of these blocks instead
    float *queries, *columns, *scores;
    i64 count, score_stride;
    int is_first;  // then no span before it has fetched its keys
    struct {
        const Token *token;
        i64 start, plain, end;  // the positions of the span that it sees. Up to `plain`, each is its own slot
    } seen[QUERY_TILE];
} Span;

INLINE i64 slot_in(const Span *s, i64 position) { return s->view ? (i64)s->view[position / BLOCK] * BLOCK + position % BLOCK : position; }

// The view's blocks lie scattered, so the CPU cannot foresee them.
INLINE void fetch_view(const Span *s, i64 position) {
    const i64 size = s->shape->key_size, value_size = s->shape->value_size, later = position + 2 * BLOCK;
    if (later < SPAN) prefetch((const char *)(s->keys + slot_in(s, later) * size), LANES * size * sizeof(float));
    prefetch((const char *)(s->values + slot_in(s, position) * value_size), LANES * value_size * sizeof(float));
}

// Scores the slots from `first` up to `end`, and meanwhile fetches their values.
static void score_keys(const Span *s, i64 first, i64 end) {
    const i64 size = s->shape->key_size, value_size = s->shape->value_size, runs = CEILING(s->count, QUERY_ROWS);
    Ahead ahead = {(const char *)(s->values + first * value_size), (const char *)(s->values + end * value_size)};
    ahead.lines = s->view ? 0 : CEILING(KEY_BLOCK * value_size / 16, runs * size);
    for (i64 block = first - first % LANES; block < end; block += KEY_BLOCK) {
        const i64 width = MIN(KEY_BLOCK, CEILING(end - block, LANES) * LANES);
        for (i64 n = 0; n < width; n += LANES) {
            const float *keys = s->keys + slot_in(s, block + n) * size;
            if (s->view) fetch_view(s, block + n);
            else if (s->is_first) prefetch((const char *)(keys + 2 * BLOCK * size), MIN(LANES, end - block - n - 2 * BLOCK) * size * (i64)sizeof(float));
            if (block + n + LANES <= end) transpose_keys(s->columns + n, keys, LANES, size);
            else transpose_keys(s->columns + n, keys, end - block - n, size);
        }
        for (i64 n = 0; n < runs; n++) {
            const i64 q = run_start(s->count, n);
            const Block b = {s->scores + q * s->score_stride + block, s->queries + q * size, s->columns, s->score_stride, size, KEY_BLOCK, size, 1};
            accumulate(b, &ahead, run_start(s->count, n + 1) - q, width);
        }
    }
}

// Turns the scores of positions start..end-1 into weights, and notes their largest and their sum.
static void weigh(float *scores, i64 start, i64 end, float cap, float *top_and_total) {
    const i64 first = start - start % LANES;
    for (i64 p = first; p < start; p++) scores[p] = scores[start];
    for (i64 p = end; p % LANES; p++) scores[p] = scores[start];
    for (i64 p = first; cap && p < end; p += LANES) AT(scores + p) = tanh_each(AT(scores + p) / cap) * cap;
    floats tops = AT(scores + first), totals = {0};
    for (i64 p = first; p < end; p += LANES) tops = max_each(tops, AT(scores + p));
    const float top = largest(tops);
    integers places;
    for (int i = 0; i < LANES; i++) places[i] = first + i;
    for (i64 p = first; p < end; p += LANES, places += LANES) {
        AT(scores + p) = exp_each(AT(scores + p) - top);
        totals += choose((places >= (int)start) & (places < (int)end), AT(scores + p), (floats){0});
    }
    top_and_total[0] = top, top_and_total[1] = sum(totals);
}

// Adds the values of `count` slots from `slot` on, as those of the positions from `position` on.
INLINE void mix(const Span *s, float *partials, i64 q, int rows, i64 position, i64 slot, i64 count, Ahead *ahead) {
    const i64 size = s->shape->value_size, stride = partial_size(s->shape);
    const Block b = {partials + q * stride, s->scores + q * s->score_stride + position, s->values + slot * size, stride, s->score_stride, size, count};
    if (count > 0) accumulate(b, ahead, rows, size);
}

// Queries go together over the positions that they all see, and otherwise token by token.
static void mix_values(const Span *s, float *partials, i64 q, i64 end_query, i64 origin, Ahead *ahead) {
    for (i64 p = 0; s->view && p < SPAN; p += BLOCK) mix(s, partials, q, end_query - q, p, slot_in(s, p), BLOCK, ahead);
    if (s->view) return;
    i64 from = 0, to = SPAN;
    for (i64 n = q; n < end_query; n++) from = MAX(from, s->seen[n].start), to = MIN(to, s->seen[n].plain);
    if (from >= to) from = to = 0;
    for (int is_after = 0; is_after < 2; is_after++) {
        for (i64 n = q, rows; n < end_query; n += rows) {
            const Token *token = s->seen[n].token;
            const i64 start = s->seen[n].start, plain = s->seen[n].plain, rest = MAX(start, to);
            for (rows = 1; n + rows < end_query && s->seen[n + rows].token == token;) rows++;
            if (!is_after) {
                mix(s, partials, n, rows, start, start, from - start, ahead);
                continue;
            }
            mix(s, partials, n, rows, rest, rest, plain - rest, ahead);
            for (i64 p = MAX(start, plain); p < s->seen[n].end; p++)
                mix(s, partials, n, rows, p, token->ancestors[origin + p - token->prefix] - origin, 1, ahead);
        }
        if (!is_after) mix(s, partials, q, end_query - q, from, from, to - from, ahead);
    }
}

// The keys that this thread most likely scores next: those of the tile's next span, or else of the next tile's first.
static Ahead next_keys(const Attending *job, const Queries *tile, i64 span) {
    if (++span == tile->end_span && tile + 1 < job->tiles + job->count) span = (++tile)->first_span;
    if (span < tile->first_span + tile->view_spans) return (Ahead){0};
    const Sequence *sequence = job->run->tokens[tile->token].sequence;
    const i64 size = job->shape->key_size, slots = MIN(SPAN, sequence->length + sequence->nodes - span * SPAN);
    const float *keys = buffer_at(sequence, job->shape->keys, key_head_of(job->shape, tile)) + span * SPAN * size;
    return (Ahead){(const char *)keys, (const char *)(keys + slots * size)};
}

static void attend_span(const Attending *job, const Queries *tile, i64 span, float *partials, int thread) {
    const Attention *shape = job->shape;
    const Run *run = job->run;
    const Sequence *sequence = run->tokens[tile->token].sequence;
    const i64 size = shape->key_size, group = group_size(shape), stride = partial_size(shape), number = span - tile->first_span;
    const i64 key_head = key_head_of(shape, tile);
    Span s;
    s.view = number < tile->view_spans ? buffer_at(sequence, shape->view, key_head) + number * BLOCKS : NULL;
    const i64 origin = s.view ? 0 : span * SPAN;
    s.shape = shape, s.count = tile->count, s.score_stride = job->score_stride, s.is_first = number == tile->view_spans;
    s.keys = buffer_at(sequence, shape->keys, key_head) + origin * size;
    s.values = buffer_at(sequence, shape->values, key_head) + origin * shape->value_size;
    s.columns = job->scratch + thread * job->scratch_size, s.scores = s.columns + size * KEY_BLOCK;
    s.queries = s.scores + job->longest * s.score_stride;
    i64 first = SPAN, end = 0;
    for (i64 n = 0; n < s.count; n++) {
        const i64 t = tile->token + (tile->first + n) / group, head = tile->head * group + (tile->first + n) % group;
        const Token *token = s.seen[n].token = run->tokens + t;
        const float *query = address(run, &run->op->a, t) + head * run->op->a.strides[1];
        for (i64 i = 0; i < size; i++) s.queries[n * size + i] = query[i] * shape->scaling;
        s.seen[n].start = MAX(first_seen(shape, token) - origin, 0), s.seen[n].end = MIN(token->position + 1 - origin, SPAN);
        s.seen[n].plain = MIN(token->prefix - origin, SPAN);
        if (s.view) s.seen[n].start = 0, s.seen[n].plain = s.seen[n].end = SPAN;
        if (s.seen[n].start >= s.seen[n].end) continue;
        first = MIN(first, s.seen[n].start), end = MAX(end, s.seen[n].plain < s.seen[n].end ? token->slot + 1 - origin : s.seen[n].end);
    }
    memset(partials, 0, s.count * stride * sizeof(float));
    if (!end) return;
    score_keys(&s, first, end);
    for (i64 n = 0; n < s.count; n++) {
        const Token *token = s.seen[n].token;
        float *scores = s.scores + n * s.score_stride;
        for (i64 p = MAX(s.seen[n].start, s.seen[n].plain); p < s.seen[n].end; p++)
            scores[p] = scores[token->ancestors[origin + p - token->prefix] - origin];
        if (s.seen[n].start >= s.seen[n].end) continue;
        float *sums = partials + n * stride + shape->value_size;
        weigh(scores, s.seen[n].start, s.seen[n].end, shape->cap, sums);
        for (i64 block = CEILING(s.seen[n].start, BLOCK); tile->notes_masses && block < s.seen[n].end / BLOCK; block++)
            sums[2 + block] = sum8(AT8(scores + block * BLOCK) + AT8(scores + block * BLOCK + 8));
    }
    const i64 runs = CEILING(s.count, QUERY_ROWS);
    Ahead ahead = next_keys(job, tile, span);
    ahead.lines = s.view ? 0 : CEILING(size / 16, runs * CEILING(shape->value_size, KEY_BLOCK));
    for (i64 n = 0; n < runs; n++) mix_values(&s, partials, run_start(s.count, n), run_start(s.count, n + 1), origin, &ahead);
}

static void merge(float *all, const float *part, i64 size) {
    if (part[size + 1] == 0) return;  // the query saw nothing there
    const float top = all[size + 1] == 0 ? part[size] : MAX(all[size], part[size]);
    const floats fades = exp_each((floats){all[size] - top, part[size] - top});
    for (i64 i = 0; i < size + 2; i++) all[i] = all[i] * fades[0] + part[i] * fades[1];
    all[size] = top;
}

INLINE float *partials_of(const Attending *job, i64 tile, i64 span) {
    return job->partials + (tile * job->spans + span - job->tiles[tile].first_span) * job->longest * partial_size(job->shape);
}

static void attend_piece(const void *shared, i64 piece, int thread) {
    const Attending *job = shared;
    const Queries *tile = job->tiles + piece / job->spans;
    const i64 span = tile->first_span + piece % job->spans;
    if (span < tile->end_span) attend_span(job, tile, span, partials_of(job, piece / job->spans, span), thread);
}

// `parts` is [span][query][partial], and `all` what they add up to.
static void note_masses(const Attending *job, const Queries *tile, const float *parts, const float *all) {
    const i64 size = job->shape->value_size, stride = partial_size(job->shape);
    float *masses = buffer_at(job->run->tokens[tile->token].sequence, job->shape->masses, tile->head);
    memset(masses, 0, tile->end_span * BLOCKS * sizeof(float));
    for (i64 span = tile->first_span; span < tile->end_span; span++, parts += job->longest * stride)
        for (i64 at = size; at < tile->count * stride; at += stride) {
            const float share = exp_each(splat(parts[at] - all[at]))[0] / all[at + 1];
            for (int block = 0; block < BLOCKS; block++) masses[span * BLOCKS + block] += share * parts[at + 2 + block];
        }
}

// Merges a tile's spans, which it first computes unless they were pieces of their own.
static void attend_tile(const void *shared, i64 index, int thread) {
    const Attending *job = shared;
    const Attention *shape = job->shape;
    const Queries *tile = job->tiles + index;
    const i64 size = shape->value_size, stride = partial_size(shape), group = group_size(shape);
    const i64 area = job->longest * stride;
    float *all = job->scratch + (thread + 1) * job->scratch_size - area;
    float *parts = job->partials ? partials_of(job, index, tile->first_span) : all - job->spans * area;
    memset(all, 0, tile->count * stride * sizeof(float));
    for (i64 n = 0; shape->sinks && n < tile->count; n++)  // a sink is a key with no value
        all[n * stride + size] = shape->sinks[tile->head * group + (tile->first + n) % group], all[n * stride + size + 1] = 1;
    for (i64 span = tile->first_span; span < tile->end_span; span++) {
        float *part = parts + (job->partials || tile->notes_masses ? span - tile->first_span : 0) * area;
        if (!job->partials) attend_span(job, tile, span, part, thread);
        for (i64 n = 0; n < tile->count; n++) merge(all + n * stride, part + n * stride, size);
    }
    if (tile->notes_masses) note_masses(job, tile, parts, all);
    for (i64 n = 0; n < tile->count; n++, all += stride) {
        const i64 t = tile->token + (tile->first + n) / group, head = tile->head * group + (tile->first + n) % group;
        float *out = address(job->run, &job->run->op->y, t) + head * size;
        const float scale = 1 / all[size + 1];
        for (i64 i = 0; i < size; i++) out[i] = all[i] * scale;
    }
}

// Fills `job->tiles`, if it is there, and counts them.
static i64 list_tiles(Attending *job, i64 threads) {
    const Attention *shape = job->shape;
    const Run *run = job->run;
    const i64 group = group_size(shape);
    i64 count = 0;
    for (i64 t = 0; t < run->count; t += count_tokens(run->tokens[t].sequence)) {
        const Sequence *s = run->tokens[t].sequence;
        const i64 queries = count_tokens(s) * group, spans = CEILING(s->length + s->nodes, SPAN);
        // Each tile walks over the keys again, so they are smaller only where threads would stand idle.
        const i64 wanted = s->notes_masses ? 1 : MIN(queries, threads / MAX(run->pass->count * shape->key_heads * spans, 1));
        const i64 tiles = MAX(CEILING(queries, QUERY_TILE), wanted);
        job->score_stride = MAX(job->score_stride, SPAN + KEY_BLOCK + 16 + (s->parents ? CEILING(s->nodes, 16) * 16 : 0));
        for (i64 n = 0; job->tiles && n < tiles; n++) {
            Queries tile = {t, queries * n / tiles, queries * (n + 1) / tiles - queries * n / tiles, 0, INT64_MAX, 0};
            for (const Token *token = run->tokens + t + tile.first / group; token <= run->tokens + t + (tile.first + tile.count - 1) / group; token++)
                tile.first_span = MIN(tile.first_span, first_seen(shape, token) / SPAN), tile.end_span = MAX(tile.end_span, token->position / SPAN + 1);
            tile.view_spans = shape->view < 0 ? 0 : s->view_spans, tile.first_span -= tile.view_spans;
            tile.notes_masses = s->notes_masses && shape->masses >= 0 && n == tiles - 1;
            job->longest = MAX(job->longest, tile.count), job->spans = MAX(job->spans, tile.end_span - tile.first_span);
            for (; tile.head < shape->key_heads; tile.head++) job->tiles[count + tile.head * tiles + n] = tile;
        }
        count += tiles * shape->key_heads;
    }
    return count;
}

static i64 attend(Team *team, const Run *run) {
    const Attention *shape = run->op->details;
    Attending job = {run, shape};
    const i64 tiles = list_tiles(&job, team->threads), stride = partial_size(shape);
    if (!(job.tiles = malloc(tiles * sizeof(Queries)))) return NO_MEMORY;
    job.count = list_tiles(&job, team->threads);
    // Few tiles would not keep the threads equally busy.
    const int splits = job.spans > 1 && team->threads > 1 && tiles < 8 * team->threads;
    job.scratch_size = ALIGNED(shape->key_size * KEY_BLOCK + job.longest * (job.score_stride + shape->key_size + (1 + job.spans) * stride));
    const i64 own = team->seats * job.scratch_size, shared = splits ? tiles * job.spans * job.longest * stride : 0;
    if (!(job.scratch = allocate((own + shared) * sizeof(float)))) return free(job.tiles), NO_MEMORY;
    if (splits) job.partials = job.scratch + own, share(team, attend_piece, &job, tiles * job.spans);
    share(team, attend_tile, &job, tiles);
    return free(job.tiles), free(job.scratch), DONE;
}

// A token may see just what another would: the last committed one before it, or the last of its block.
static i64 attend_by_sight(Team *team, const Run *run) {
    const i64 sight = ((const Attention *)run->op->details)->sight;
    if (sight != TEXT && sight != WHOLE_BLOCK) return attend(team, run);
    Run others = *run;
    if (!(others.tokens = malloc(run->count * sizeof(Token)))) return NO_MEMORY;
    for (i64 t = 0; t < run->count; t++) {
        const Sequence *s = run->tokens[t].sequence;
        const i64 last = sight == TEXT ? MAX(MIN(run->tokens[t].slot, s->length) - 1, 0) : s->length + s->nodes - 1;
        others.tokens[t] = (Token){.sequence = s, .slot = last, .position = last, .prefix = last + 1};
    }
    const i64 outcome = attend(team, &others);
    return free(others.tokens), outcome;
}
